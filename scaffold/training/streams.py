"""IterableDatasets: samples that have an order but no index."""

import copy
import hashlib
import logging
import pickle
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import from_all
from scaffold.errors import Mistake
from scaffold.nested import to_numpy
from scaffold.seeding import reseed

log = logging.getLogger(__name__)


class Stream:
    """Passes over an IterableDataset, in this process, with a place that can be saved."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.stateful = hasattr(dataset, "state_dict")
        self.beginning = copy.deepcopy(dataset.state_dict()) if self.stateful else None
        self.epoch, self.taken = 0, 0
        self.samples: Iterator[Any] | None = None

    @cached_property
    def shared(self) -> bool:
        """Whether all ranks see one stream, to be dealt out, rather than a share each. Every rank must ask."""
        if world_size() == 1:
            return True
        reseed("peek")
        first = pickle.dumps(to_numpy(list(islice(self.one_pass(), 1))))
        return len(set(from_all(hashlib.sha256(first).digest()))) == 1

    def one_pass(self, epoch: int = 0, place: Any = None) -> Iterator[Any]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if self.stateful:
            self.dataset.load_state_dict(copy.deepcopy(self.beginning) if place is None else place)
        return iter(self.dataset)

    def take(self, count: int) -> list[Any]:
        """The next samples, starting another pass whenever one ends."""
        found: list[Any] = []
        while True:
            if self.samples is None:
                self.samples = self.one_pass(self.epoch)
            more = list(islice(self.samples, count - len(found)))
            found += more
            self.taken += len(more)
            if len(found) == count:
                return found
            if not self.taken:
                raise Mistake(f"data.train gives no samples in pass {self.epoch + 1} on rank {rank()}.")
            self.epoch, self.taken, self.samples = self.epoch + 1, 0, None

    def state_dict(self) -> dict[str, Any]:
        """Every rank's place. Every rank must call it."""
        place = self.dataset.state_dict() if self.stateful else None
        mine = {"epoch": self.epoch, "taken": self.taken, "place": place}
        return {"shared": self.shared, "ranks": [mine] if self.shared else from_all(mine)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shares = 1 if self.shared else world_size()
        if len(state["ranks"]) != shares:
            raise Mistake(
                f"data.train was saved as {len(state['ranks'])} stream(s) and is now {shares}: "
                "a stream that shards itself needs as many processes as before."
            )
        mine = state["ranks"][0 if self.shared else rank()]
        if self.stateful:
            self.epoch, self.taken = mine["epoch"], mine["taken"]
            self.samples = self.one_pass(self.epoch, mine["place"])
        else:
            log.info("data.train has no state_dict, so it is replayed from its start to its place.")
