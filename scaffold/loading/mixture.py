"""Several datasets as one, by weight."""

import math
import numbers
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from scaffold.errors import Mistake, listed, nearest
from scaffold.loading.order import Order, shuffled
from scaffold.seeding import derive


class Mixture(ConcatDataset):
    """A training set that takes from each of `datasets` in proportion to its weight. Both are dicts by name.

    `weights` may also be a list of stages, `[{"from_step": 1, "weights": {…}}, …]`; a source that a stage leaves
    out has no weight there. The proportions hold to within a few samples over any stretch. Each source is
    shuffled, and read to its end before it repeats. An epoch is as many samples as all sources have together.
    """

    def __init__(self, datasets: Mapping[str, Any], weights: Mapping[str, float] | Sequence[Mapping[str, Any]]) -> None:
        if not isinstance(datasets, Mapping) or not datasets:
            raise Mistake("A Mixture needs its datasets as a dict by name.")
        for name, dataset in datasets.items():
            if isinstance(dataset, IterableDataset | Mixture):
                raise Mistake(f"The Mixture's {name} is a {type(dataset).__name__}; it needs plain, indexed datasets.")
            if len(dataset) == 0:
                raise Mistake(f"The Mixture's {name} is empty.")
        self.names = sorted(datasets)  # so that the order of the dict does not matter
        super().__init__([datasets[name] for name in self.names])
        stages: list[Any] = [{"from_step": 1, "weights": weights}] if isinstance(weights, Mapping) else list(weights)
        self.stages = [_checked_stage(stage, self.names) for stage in stages]
        first_steps = [first_step for first_step, _ in self.stages]
        if first_steps[:1] != [1] or any(earlier >= later for earlier, later in pairwise(first_steps)):
            raise Mistake(f"A Mixture's stages must begin at from_step=1 and rise from there, not at {first_steps}.")
        if unweighted := [name for name in self.names if all(name not in stage["weights"] for stage in stages)]:
            raise Mistake(f"The Mixture has no weight for {listed(unweighted)}; give it one, which may be 0.")


class _Span(NamedTuple):
    """Positions that have the same weights."""

    start: int
    weights: list[float]
    read_before: list[int]  # how many samples each source had given by `start`


class MixtureOrder(Order):
    """Deals the positions to a mixture's sources by arithmetic, so that no position needs those before it."""

    def __init__(self, mixture: Mixture, batch_size: int, seed: int) -> None:
        super().__init__(len(mixture), seed)
        self.names = mixture.names
        self.lengths = [len(dataset) for dataset in mixture.datasets]  # type: ignore[arg-type]
        self.stages = [((first_step - 1) * batch_size, weights) for first_step, weights in mixture.stages]
        self._plan_from(0, [0] * len(self.names))

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Indices into the sources laid end to end, and for each the epoch that its own source is in."""
        indices = np.empty_like(positions)
        epochs = np.empty_like(positions)
        span_numbers = np.searchsorted([span.start for span in self.spans], positions, side="right") - 1
        for number in np.unique(span_numbers):
            span = self.spans[number]
            places = np.flatnonzero(span_numbers == number)
            before = _deal(positions[places] - span.start, span.weights)
            after = _deal(positions[places] - span.start + 1, span.weights)
            for source, name in enumerate(self.names):
                is_its_turn = after[source] > before[source]
                read = span.read_before[source] + before[source][is_its_turn]
                length = self.lengths[source]
                source_seed = derive(self.seed, "mixture", name)[0]
                indices[places[is_its_turn]] = sum(self.lengths[:source]) + shuffled(read, length, source_seed)
                epochs[places[is_its_turn]] = read // length
        return indices, epochs

    def start_at(self, position: int) -> None:
        """Begin every source at this position. The stages still count the run's steps."""
        super().start_at(position)
        self._plan_from(position, [0] * len(self.names))

    def progress(self, position: int) -> dict[str, float]:
        """The epochs of the whole, and those of each source."""
        sources = zip(self.names, self._read_by(position), self.lengths, strict=True)
        return super().progress(position) | {f"epoch/{name}": read / length for name, read, length in sources}

    def state_dict(self, position: int) -> dict[str, Any]:
        """How far each source has been read, and from where that was counted."""
        return super().state_dict(position) | {
            "lengths": dict(zip(self.names, self.lengths, strict=True)),
            "read": dict(zip(self.names, self._read_by(position), strict=True)),
            "position": position,
            "origin": [self.spans[0].start, dict(zip(self.names, self.spans[0].read_before, strict=True))],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the weights or the sources have changed, each source goes on from where it had been read to."""
        super().load_state_dict(state)
        if "read" not in state:
            return
        for name, length in zip(self.names, self.lengths, strict=True):
            if state["lengths"].get(name, length) != length:
                raise Mistake(
                    f"The Mixture's {name} has length {length}, but this run began with {state['lengths'][name]}; "
                    "put the data back, or give the new data another name."
                )
        start, read_before = state["origin"]
        self._plan_from(start, [read_before.get(name, 0) for name in self.names])
        read = [state["read"].get(name, 0) for name in self.names]
        if self._read_by(state["position"]) != read:
            self._plan_from(state["position"], read)

    def _plan_from(self, start: int, read_before: list[int]) -> None:
        weights = [weights for stage_start, weights in self.stages if stage_start <= start][-1]
        self.spans = [_Span(start, weights, read_before)]
        for stage_start, weights in self.stages:
            if stage_start > start:
                self.spans.append(_Span(stage_start, weights, self._read_by(stage_start)))

    def _read_by(self, position: int) -> list[int]:
        span = [span for span in self.spans if span.start <= position][-1]
        dealt = _deal(np.array([position - span.start]), span.weights)
        return [before + int(count[0]) for before, count in zip(span.read_before, dealt, strict=True)]


def _deal(counts: np.ndarray, weights: list[float]) -> list[np.ndarray]:
    """For each source, how many of the first `counts` positions are its own.

    The positions are shared between two halves of the sources by rounding, and so on within each half.
    """
    if len(weights) == 1:
        return [counts]
    half = len(weights) // 2
    share = sum(weights[:half]) / (sum(weights[:half]) + sum(weights[half:]) or 1)
    first_half = np.floor(counts * share + 0.5).astype(np.int64)
    return _deal(first_half, weights[:half]) + _deal(counts - first_half, weights[half:])


def _checked_stage(stage: Any, names: list[str]) -> tuple[int, list[float]]:
    if not isinstance(stage, Mapping) or set(stage) != {"from_step", "weights"}:
        raise Mistake(f'A Mixture\'s stage is like {{"from_step": 1, "weights": {{…}}}}, not {stage}.')
    first_step = stage["from_step"]
    if not isinstance(first_step, numbers.Real) or first_step % 1:
        raise Mistake(f"A Mixture's from_step must be a whole number of steps, not {first_step!r}.")
    for name, weight in stage["weights"].items():
        if name not in names:
            raise Mistake(f"The Mixture has a weight for {name}, but no such dataset.{nearest(str(name), names)}")
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise Mistake(f"The Mixture's weight for {name} must be a number, at least 0, not {weight!r}.")
    weights = [float(stage["weights"].get(name, 0)) for name in names]
    if not any(weights):
        raise Mistake(f"The Mixture's weights from step {first_step} are all 0.")
    return int(float(first_step)), weights
