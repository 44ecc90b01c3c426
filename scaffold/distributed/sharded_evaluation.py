"""Lets the ranks call an FSDP model in different ways during an evaluation, as they do in `generate()`.

FSDP gathers a unit's parameters in a collective, and expects all ranks to reach the same units in the same order. Here,
each rank says which unit it needs next, and all ranks gather that unit together, whether they need it or not.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from scaffold.base.markers import Handle
from scaffold.distributed.collectives import all_reduce_max

NO_UNIT = -1  # what a rank asks for once it has finished its own calls


class OnDemandGatherer(Handle):
    """Gathers the units of an FSDP model in the order in which the ranks ask for them."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.is_active = False
        self.units = _units_by_priority(root)
        # FSDP gathers the root's parameters when a registered method is called, so this one need not do anything.
        root.gather_root = lambda: None
        register_fsdp_forward_method(root, "gather_root")

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, let each rank call the model's methods any number of times, without gradients."""
        if self.is_active:
            yield
            return
        with ExitStack() as hooks:
            for number, unit in enumerate(self.units):
                hook = partial(self._wait_for, number)
                hooks.enter_context(unit.register_forward_pre_hook(hook, prepend=True))
            # The parameters outside all blocks stay gathered, because any method may use them.
            self.root.set_reshard_after_forward(False, recurse=False)
            self.root.gather_root()
            self.is_active = True
            try:
                yield
                self.serve_other_ranks()
            finally:
                self.is_active = False
                self.root.set_reshard_after_forward(True, recurse=False)
                self.root.reshard()

    def serve_other_ranks(self) -> None:
        """Take part in the other ranks' gathers until all have finished their calls."""
        self._wait_for(NO_UNIT)

    def _wait_for(self, wanted: int, *_hook_arguments: Any) -> None:
        """Gather the units that other ranks ask for, until unit number `wanted` has the highest priority."""
        while True:
            [chosen] = all_reduce_max(wanted)
            if chosen == wanted:
                return
            self.units[chosen].unshard()
            self.units[chosen].reshard()


def _units_by_priority(root: Any) -> list[Any]:
    """Return the FSDP units below the root, from the lowest priority to the highest.

    Inner units have a higher priority, because a rank may wait for an inner unit while it holds the outer one. At equal
    depth, earlier units have a higher priority, so that ranks that lag behind catch up.
    """
    depths = {}
    for name, unit in root.named_modules():
        if name and isinstance(unit, FSDPModule):
            depths[unit] = name.count(".")
    last_first = list(reversed(depths))
    return sorted(last_first, key=depths.__getitem__)  # The sort is stable.
