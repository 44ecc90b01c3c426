"""IterableDatasets: samples that have an order but no index."""

import copy
import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.loading.generators import Generators, set_state, state_of
from scaffold.nested.digest import digest

log = logging.getLogger(__name__)


class Stream:
    """Passes over an IterableDataset, in this process, with a position that can be saved."""

    def __init__(self, dataset: Any, collate_fn: Any = None) -> None:
        self.dataset = dataset
        self.stateful = hasattr(dataset, "state_dict")
        self.initial_state = copy.deepcopy(dataset.state_dict()) if self.stateful else None
        self.epoch = 0
        self.taken = 0  # samples of this epoch
        self.samples: Iterator[Any] | None = None
        self.generators = Generators(dataset, dataset.state_dict if self.stateful else None)
        if self.generators.own:
            # One that reading does not draw from is only copied, as Hugging Face does to get each epoch's order.
            _, drawn_from = self._peek()
            self.generators.keep_only(lambda generator: generator in drawn_from)
        self.generators.own += [(f"collate{name}", generator) for name, generator in Generators(collate_fn).own]

    @cached_property
    def shared(self) -> bool:
        """Whether all ranks see one stream, to be dealt out, rather than a shard each. Every rank must ask."""
        if world_size() == 1:
            return True
        first_samples, _ = self._peek()
        if len(set(all_gather_object(digest(first_samples)))) == 1:
            return True
        # A generator that starts alike on all ranks may be how they agree on the shards, so it is left alone.
        states = {digest(state_of(generator)) for _, generator in self.generators.own}
        on_all_ranks = set.intersection(*all_gather_object(states))
        self.generators.keep_only(lambda generator: digest(state_of(generator)) not in on_all_ranks)
        return False

    def one_pass(self, epoch: int = 0, state: Any = None) -> Iterator[Any]:
        """The samples of one epoch, from its start or from a `state` of the dataset."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if self.stateful:
            self.dataset.load_state_dict(copy.deepcopy(self.initial_state) if state is None else state)
        return iter(self.dataset)

    def take(self, count: int) -> list[Any]:
        """The next samples, starting another epoch whenever one ends."""
        samples: list[Any] = []
        while True:
            if self.samples is None:
                self.samples = self.one_pass(self.epoch)
            more = list(islice(self.samples, count - len(samples)))
            samples += more
            self.taken += len(more)
            if len(samples) == count:
                return samples
            if not self.taken:
                raise Mistake(f"data.train gives no samples in pass {self.epoch + 1} on rank {rank()}.")
            self.epoch += 1
            self.taken = 0
            self.samples = None

    def state_dict(self) -> dict[str, Any]:
        """Every rank's position. Every rank must call it."""
        dataset_state = self.dataset.state_dict() if self.stateful else None
        position = {"epoch": self.epoch, "taken": self.taken, "place": dataset_state}
        return {"shared": self.shared, "ranks": [position] if self.shared else all_gather_object(position)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved position, if the dataset can. If not, its reader must replay it."""
        shards = 1 if self.shared else world_size()
        if len(state["ranks"]) != shards:
            raise Mistake(
                f"data.train was saved as {len(state['ranks'])} stream(s) and is now {shards}: "
                "a stream that shards itself needs as many processes as before."
            )
        if not self.stateful:
            log.info("data.train has no state_dict, so it is replayed from its start to its place.")
            return
        position = state["ranks"][0 if self.shared else rank()]
        self.epoch = position["epoch"]
        self.taken = position["taken"]
        self.samples = self.one_pass(self.epoch, position["place"])

    def _peek(self) -> tuple[list[Any], list[Any]]:
        """A list of the first sample, and the generators that reading it drew from. They are left as they were."""
        generators = [generator for _, generator in self.generators.own]
        original_states = list(map(state_of, generators))
        self.generators.reseed("peek")
        seeded = [digest(state_of(generator)) for generator in generators]
        samples = list(islice(self.one_pass(), 1))
        drawn_from = []
        for generator, original_state, before in zip(generators, original_states, seeded, strict=True):
            if digest(state_of(generator)) != before:
                drawn_from.append(generator)
            set_state(generator, original_state)
        return samples, drawn_from
