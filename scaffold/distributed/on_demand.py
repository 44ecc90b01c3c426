"""Evaluating under FSDP when the ranks call the model in different ways, as they do in `generate()`.

FSDP gathers a unit's parameters in a collective, and counts on all ranks to reach the same units in the same order.
Here each rank says which unit it needs next, and all ranks gather it together, whether they need it or not.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from scaffold.distributed.collectives import all_reduce_max

NOTHING = -1  # what a rank needs that has finished its own calls


class OnDemandGatherer:
    """Gathers the units of one sharded module. Every rank makes the same calls of its methods."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.is_active = False
        # The last of those asked for is served first. A rank may wait for an inner unit while it holds the outer
        # one, so inner units come last. Earlier ones come after later ones, so that ranks which lag catch up.
        named = [(name, unit) for name, unit in root.named_modules() if isinstance(unit, FSDPModule) and name]
        named.reverse()
        self.units: list[Any] = [unit for _, unit in sorted(named, key=lambda item: item[0].count("."))]
        root.gather_root = lambda: None
        register_fsdp_forward_method(root, "gather_root")

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, any method of the module works without gradients, as often as each rank likes."""
        if self.is_active:
            yield
            return
        with ExitStack() as hooks:
            for number, unit in enumerate(self.units):
                hooks.enter_context(unit.register_forward_pre_hook(partial(self._wait_for, number), prepend=True))
            self.root.set_reshard_after_forward(False, recurse=False)
            self.root.gather_root()  # What is in no block stays whole, since any method may use it.
            self.is_active = True
            try:
                yield
                self.serve_other_ranks()
            finally:
                self.is_active = False
                self.root.set_reshard_after_forward(True, recurse=False)
                self.root.reshard()

    def serve_other_ranks(self) -> None:
        """Join in the gathers of the other ranks, until they have all come here too."""
        self._wait_for(NOTHING)

    def _wait_for(self, wanted: int, *_hook_arguments: Any) -> None:
        while (served := all_reduce_max(wanted)[0]) != wanted:
            self.units[served].unshard()
            self.units[served].reshard()
