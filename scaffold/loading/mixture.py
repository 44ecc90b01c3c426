"""Trains on several datasets at once, in proportions that weights set."""

import math
import numbers
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.loading.orders import Order, shuffled
from scaffold.loading.plan import BatchPlan
from scaffold.seeding import derive


class Mixture(ConcatDataset):
    """A training set that takes from each of `datasets` in proportion to its weight. Both are dicts by name.

    `weights` may also be a list of stages, `[{"from_step": 1, "weights": {…}}, …]`; a source that a stage leaves
    out has weight 0 there. The proportions hold to within a few samples over any range of steps. Each source is
    shuffled, and read to its end before it repeats. An epoch is as many samples as all sources have together.
    """

    def __init__(self, datasets: Mapping[str, Any], weights: Mapping[str, float] | Sequence[Mapping[str, Any]]) -> None:
        _check_sources(datasets)
        self.names = sorted(datasets)  # Sorting makes the order of the dict irrelevant.
        super().__init__([datasets[name] for name in self.names])
        self.stages = _parse_stages(weights, self.names)  # pairs of a first step and a weight for each of `names`


def _check_sources(datasets: Any) -> None:
    if not isinstance(datasets, Mapping) or not datasets:
        raise Mistake("A Mixture needs its datasets as a dict by name.")
    for name, dataset in datasets.items():
        if isinstance(dataset, IterableDataset | Mixture):
            raise Mistake(f"The Mixture's {name} is a {type(dataset).__name__}; it needs plain, indexed datasets.")
        if len(dataset) == 0:
            raise Mistake(f"The Mixture's {name} is empty.")


def _parse_stages(weights: Any, names: list[str]) -> list[tuple[int, list[float]]]:
    """Validate the `weights` argument of a Mixture, and return each stage's first step and weights."""
    if isinstance(weights, Mapping):
        weights = [{"from_step": 1, "weights": weights}]
    stages = []
    unweighted = set(names)
    for stage in weights:
        stages.append(_parse_stage(stage, names))
        unweighted -= set(stage["weights"])

    first_steps = [first_step for first_step, _ in stages]
    is_rising = all(earlier < later for earlier, later in pairwise(first_steps))
    if first_steps[:1] != [1] or not is_rising:
        raise Mistake(f"A Mixture's stages must begin at from_step=1 and rise from there, not at {first_steps}.")
    if unweighted:
        raise Mistake(f"The Mixture has no weight for {comma_list(sorted(unweighted))}; give it one, which may be 0.")
    return stages


def _parse_stage(stage: Any, names: list[str]) -> tuple[int, list[float]]:
    if not isinstance(stage, Mapping) or set(stage) != {"from_step", "weights"}:
        raise Mistake(f'A Mixture\'s stage is like {{"from_step": 1, "weights": {{…}}}}, not {stage}.')
    first_step = stage["from_step"]
    if not isinstance(first_step, numbers.Real) or first_step % 1:
        raise Mistake(f"A Mixture's from_step must be a whole number of steps, not {first_step!r}.")
    weights = dict.fromkeys(names, 0.0)
    for name, weight in stage["weights"].items():
        if name not in names:
            raise Mistake(f"The Mixture has a weight for {name}, but no such dataset.{did_you_mean(str(name), names)}")
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise Mistake(f"The Mixture's weight for {name} must be a number, at least 0, not {weight!r}.")
        weights[name] = float(weight)
    if not any(weights.values()):
        raise Mistake(f"The Mixture's weights from step {first_step} are all 0.")
    return int(float(first_step)), list(weights.values())


class _Segment(NamedTuple):
    """Consecutive positions that have the same weights."""

    start: int
    weights: list[float]
    read_before: list[int]  # for each source, the number of its samples before `start`


class MixtureOrder(Order):
    """Assigns each position to one of a mixture's sources by arithmetic, so no position depends on earlier ones."""

    def __init__(self, mixture: Mixture, plan: BatchPlan, seed: int) -> None:
        super().__init__(len(mixture), seed)
        self.names = mixture.names
        self.lengths = [len(dataset) for dataset in mixture.datasets]  # type: ignore[arg-type]
        self.weights_from_position: dict[int, list[float]] = {}
        for first_step, weights in mixture.stages:
            self.weights_from_position[plan.position(first_step - 1)] = weights
        self._plan_segments(0, [0] * len(self.names))

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each position's index into the concatenated sources, and the epoch that its own source is in."""
        indices = np.empty_like(positions)
        epochs = np.empty_like(positions)
        starts = [segment.start for segment in self.segments]
        segment_numbers = np.searchsorted(starts, positions, side="right") - 1
        for number in np.unique(segment_numbers):
            inside = segment_numbers == number
            indices[inside], epochs[inside] = self._samples_in(self.segments[number], positions[inside])
        return indices, epochs

    def start_at(self, position: int) -> None:
        """Begin every source at this position. The stages still count steps from the start of the run."""
        super().start_at(position)
        self._plan_segments(position, [0] * len(self.names))

    def progress(self, position: int) -> dict[str, float]:
        progress = super().progress(position)
        read = self._read_before(position)
        for source, name in enumerate(self.names):
            progress[f"epoch/{name}"] = read[source] / self.lengths[source]
        return progress

    def state_dict(self, position: int) -> dict[str, Any]:
        first = self.segments[0]
        return super().state_dict(position) | {
            "lengths": self._by_name(self.lengths),
            "read": self._by_name(self._read_before(position)),
            "position": position,
            "origin": [first.start, self._by_name(first.read_before)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue each source from where it was, even if the weights or the set of sources have changed."""
        super().load_state_dict(state)
        if state["kind"] != MixtureOrder.__name__:
            return
        for name, length in self._by_name(self.lengths).items():
            saved_length = state["lengths"].get(name, length)
            if saved_length != length:
                raise Mistake(
                    f"The Mixture's {name} has length {length}, but this run began with {saved_length}; "
                    "put the data back, or give the new data another name."
                )
        start, read_before_start = state["origin"]
        self._plan_segments(start, self._by_source(read_before_start))
        read = self._by_source(state["read"])
        if self._read_before(state["position"]) != read:  # Today's weights would not have led to the saved counts.
            self._plan_segments(state["position"], read)

    def _samples_in(self, segment: _Segment, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Do the work of `samples_at` for positions that are all in one segment."""
        indices = np.empty_like(positions)
        epochs = np.empty_like(positions)
        offsets = positions - segment.start
        counts_before = _apportion(offsets, segment.weights)
        counts_after = _apportion(offsets + 1, segment.weights)
        first_index = 0
        for source, name in enumerate(self.names):
            # A position belongs to the source whose count it raises.
            is_own = counts_after[source] > counts_before[source]
            read = segment.read_before[source] + counts_before[source][is_own]
            length = self.lengths[source]
            seed = derive(self.seed, "mixture", name)[0]
            indices[is_own] = first_index + shuffled(read, length, seed)
            epochs[is_own] = read // length
            first_index += length
        return indices, epochs

    def _plan_segments(self, start: int, read_before: list[int]) -> None:
        """Set the segments from `start` on, given how many samples each source has supplied before it."""
        for stage_start, weights in self.weights_from_position.items():
            if stage_start <= start:  # The last such stage is the one in force at `start`.
                self.segments = [_Segment(start, weights, read_before)]
            else:
                self.segments.append(_Segment(stage_start, weights, self._read_before(stage_start)))

    def _read_before(self, position: int) -> list[int]:
        """Return, for each source, the number of its samples before a position."""
        begun = [segment for segment in self.segments if segment.start <= position]
        segment = begun[-1]
        counts = _apportion(np.array([position - segment.start]), segment.weights)
        read = []
        for earlier, count in zip(segment.read_before, counts, strict=True):
            read.append(earlier + count.item())
        return read

    def _by_name(self, values: list[int]) -> dict[str, int]:
        return dict(zip(self.names, values, strict=True))

    def _by_source(self, counts: dict[str, int]) -> list[int]:
        """Return saved counts in the order of today's sources. A new source has 0."""
        return [counts.get(name, 0) for name in self.names]


def _apportion(totals: np.ndarray, weights: list[float]) -> list[np.ndarray]:
    """Return, for each source, how many of the first N positions it gets, for each N in `totals`.

    The positions are shared between the two halves of the sources by rounding, and then within each half.
    """
    if len(weights) == 1:
        return [totals]
    middle = len(weights) // 2
    left_weights = weights[:middle]
    right_weights = weights[middle:]
    total_weight = sum(left_weights) + sum(right_weights)
    left_share = sum(left_weights) / (total_weight or 1)
    left_totals = np.floor(totals * left_share + 0.5).astype(np.int64)
    return _apportion(left_totals, left_weights) + _apportion(totals - left_totals, right_weights)
