"""Reads the steps of a map-style training set. `stream_source.py` does the same for an IterableDataset."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate, chain, tee
from typing import Any, NamedTuple

import numpy as np

from scaffold.distributed.collectives import rank
from scaffold.errors import Mistake
from scaffold.loading.mixture import Mixture, MixtureOrder
from scaffold.loading.orders import Order
from scaffold.loading.plan import BatchPlan, Period, Starts
from scaffold.loading.reading import Loader, LoaderOptions, Reader, ReadRequest, StepRead
from scaffold.loading.samplers import ListOrder, SamplerOrder
from scaffold.state.walk import walk

log = logging.getLogger(__name__)
INDICES_AT_ONCE = 16384  # Computing the order for many steps together spreads NumPy's overhead over them.


class IndexedSource:
    """A map-style training set. Its `Order` gives the sample at any position, so any step can be read directly."""

    def __init__(self, dataset: Any, sampler: Any, plan: BatchPlan, options: LoaderOptions) -> None:
        self.plan = plan
        self.seed = options.seed
        self.salt = options.salt
        self.length = len(dataset)
        self.order = self._make_order(dataset, sampler)
        self.epoch_length = self.order.epoch_length
        most_micros = max(len(stage.spans[rank()]) for stage in plan.stages)
        reader = Reader(dataset, options.collate_fn, options.salt)
        self.loader = Loader(reader, options, options.workers, requests_per_step=most_micros)
        self._leaps = 0  # how many steps skip an epoch; see `leap_over_epochs`
        self._leap_after_step = 0

    def read(self, done: int, last: int) -> Iterator[StepRead]:
        """Yield this rank's micro-batches for each step after `done`, up to `last`."""
        answers = self.loader.read(self._requests(done, last))
        own_rank = rank()
        for step in range(done + 1, last + 1):
            stage = self.plan.at(step)
            epoch = self.order.epoch_at(self._position(step - 1))
            micros = [next(answers) for _ in stage.spans[own_rank]]
            yield StepRead(step, epoch, stage.size, stage.starts, micros)

    def replay(self, done: int) -> Iterator[None]:
        """Yield nothing, because only an IterableDataset may have to be read again to reach a step."""
        return iter(())

    def steps_in(self, epochs: Any, before: int | None = None) -> Any:
        """Return the steps in the first `epochs` epochs, or in the last ones up to step `before`, without rounding."""
        if before is None:
            return self.plan.steps_to(self.order.length_of(epochs))
        earlier_epochs = self._epochs_after(before) - epochs
        if earlier_epochs > 0:
            return before - self.steps_in(earlier_epochs)
        return self.steps_in(epochs)

    def period_of(self, epochs: Fraction) -> Period:
        """Return the interval that ends once in every `epochs` epochs."""
        return Period(self.steps_in(epochs), lambda done: self._epochs_after(done) // epochs)

    def progress(self, done: int) -> dict[str, float]:
        """Return the metrics that say how many epochs the first `done` steps have read."""
        return self.order.progress(self._position(done))

    def leap_over_epochs(self, done: int, last: int) -> None:
        """Make each of the two steps after `done` skip an epoch, if the run is that long.

        This lets `scaffold check` reach later epochs within a few steps.
        """
        spare_positions = self.plan.position(last) - self.plan.position(done + 3)
        spare_epochs = max(spare_positions, 0) // self.epoch_length
        self._leaps = min(spare_epochs, 2)
        self._leap_after_step = done

    def seeded_rng_names(self) -> list[str]:
        """Return the names of the RNGs in the dataset, the collate function and the sampler that get seeded."""
        # The reader looks for RNGs in the list [dataset, collate_fn], so their names begin with a list index.
        holders = {".0": "data.train", ".1": "data.collate_fn"}
        names = []
        for name, _ in self.loader.reader.rngs.held:
            prefix = name[:2]
            names.append(holders.get(prefix, prefix) + name[2:])
        return names + self.order.seeded_rng_names()

    def state_dict(self, done: int) -> dict[str, Any]:
        """Return what a resume after step `done` needs."""
        order = self.order.state_dict(self._position(done))
        return {"length": self.length, "stream": None, "order": order}

    def could_continue(self, state: dict[str, Any]) -> bool:
        """Return whether a saved state can apply to this dataset."""
        if state["length"] is None:  # An IterableDataset saved it.
            return False
        if isinstance(self.order, MixtureOrder) and state["order"]["kind"] == MixtureOrder.__name__:
            return True  # Sources may come and go. The order compares the length of each when it loads.
        return state["length"] == self.length

    def load_state_dict(self, state: dict[str, Any], done: int, data_changed: bool, saved_processes: int) -> None:
        """Continue the saved order. Only a `StreamSource` needs the other arguments."""
        if state["order"]["kind"] != type(self.order).__name__:
            log.info("data.train had another kind of order up to here, so this epoch may repeat or skip samples.")
        self.order.load_state_dict(state["order"])

    def start_after(self, done: int) -> None:
        """Begin the dataset's first epoch after step `done`, for a branch that switches to this data."""
        self.order.start_at(self.plan.position(done))

    def close(self) -> None:
        """Stop the loader's workers."""
        self.loader.close()

    def _make_order(self, dataset: Any, sampler: Any) -> Order:
        if sampler is not None:
            return SamplerOrder(sampler, self.length, self.seed, self.salt)
        if isinstance(dataset, Mixture):
            return MixtureOrder(dataset, self.plan, self.seed)
        _check_holds_no_mixture(dataset)
        return Order(self.length, self.seed)

    def _epochs_after(self, done: int) -> Fraction:
        return self.order.epochs_in(self.plan.position(done))

    def _position(self, done: int) -> int:
        """Return the position of the first sample after step `done`, including any epochs that are skipped."""
        position = self.plan.position(done)
        if self._leaps and done > self._leap_after_step:
            leaps_done = min(done - self._leap_after_step, self._leaps)
            position += leaps_done * self.epoch_length
        return position

    def _requests(self, done: int, last: int) -> Iterator[ReadRequest]:
        """Yield a request for each of this rank's micro-batches in the steps after `done`, up to `last`."""
        while done < last:
            stage = self.plan.at(done + 1)
            spans = stage.spans[rank()]
            first_offset = spans[0].start
            offsets = np.arange(first_offset, spans[-1].stop)
            steps = self._steps_to_index_together(done, last, len(offsets))

            # These arrays have a row for each step, and a column for each of this rank's samples.
            step_positions = self._position(done) + stage.size * np.arange(len(steps))
            positions = step_positions[:, None] + offsets
            indices, epochs = self.order.samples_at(positions.ravel())
            indices = indices.reshape(positions.shape)
            epochs = epochs.reshape(positions.shape)

            for row, step in enumerate(steps):
                seed_key = (self.seed, "read", step)
                for span in spans:
                    columns = slice(span.start - first_offset, span.stop - first_offset)
                    yield ReadRequest(seed_key, span.start, indices[row, columns], epochs[row, columns])
            done = steps[-1]

    def _steps_to_index_together(self, done: int, last: int, samples_per_step: int) -> range:
        """Return the steps after `done` whose indices are computed in one call. They are all in one stage."""
        # A sampler is not run before its pass is needed, because its weights may still change.
        if isinstance(self.order, SamplerOrder) or self._leaps:
            count = 1
        else:
            count = max(INDICES_AT_ONCE // samples_per_step, 1)
        final_step = min(done + count, last, self.plan.end_of_stage(done + 1))
        return range(done + 1, int(final_step) + 1)


class _PlannedStep(NamedTuple):
    """A `StepRead` whose micro-batches are still to be read."""

    step: int
    epoch: int
    size: int
    starts: Starts
    requests: list[ReadRequest]


class ListSource(IndexedSource):
    """A training set with a batch sampler. The plan counts lists, and a step has all the samples of its lists."""

    order: ListOrder

    def read(self, done: int, last: int) -> Iterator[StepRead]:
        planned_steps = map(self._plan_step, range(done + 1, last + 1))
        for_loader, for_loop = tee(planned_steps)  # The loader's workers run ahead of the loop.
        requests = chain.from_iterable(planned.requests for planned in for_loader)
        answers = self.loader.read(requests)
        for planned in for_loop:
            micros = [next(answers) for _ in planned.requests]
            yield StepRead(planned.step, planned.epoch, planned.size, planned.starts, micros)

    def _make_order(self, dataset: Any, sampler: Any) -> Order:
        return ListOrder(sampler, self.length, self.seed, self.salt)

    def _plan_step(self, step: int) -> _PlannedStep:
        stage = self.plan.at(step)
        position = self._position(step - 1)
        lists = [self.order.list_at(position + number) for number in range(stage.size)]
        lengths = [len(each.indices) for each in lists]
        offsets = list(accumulate(lengths, initial=0))

        # The plan says which lists a rank gets. A micro-batch's `start` counts samples instead.
        starts = []
        for list_numbers in stage.starts:
            starts.append(tuple(offsets[number] for number in list_numbers))

        requests = []
        for number in stage.starts[rank()]:
            indices, epoch = lists[number]
            epochs = np.full(len(indices), epoch)
            requests.append(ReadRequest((self.seed, "read", step), offsets[number], indices, epochs))
        return _PlannedStep(step, lists[0].epoch, sum(lengths), tuple(starts), requests)


def _check_holds_no_mixture(dataset: Any) -> None:
    """Raise if a wrapper, such as a Subset, hides a Mixture, whose weights would then be ignored."""
    for node in walk(dataset, "data.train"):
        is_attribute = node.name.startswith("data.train.") and "__" not in node.name
        if is_attribute and isinstance(node.value, Mixture):
            raise Mistake(
                f"{node.name} is a Mixture, whose weights act only if it is data.train itself; wrap its sources."
            )
