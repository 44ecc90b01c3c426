"""Which sample stands at each position: by a shuffle, a sampler, a batch sampler, or a mixture of several datasets."""

import math
import numbers
import operator
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.loading.plan import BatchPlan
from scaffold.seeding import derive
from scaffold.state.hashing import hash_of
from scaffold.state.rngs import RngSet
from scaffold.state.walk import walk

ROUNDS = 12
LONGEST_PASS_WITHOUT_LENGTH = 20  # times the dataset's length, and a million more


class Order:
    """The default order: each epoch is a shuffle, which is computed and never stored."""

    start = 0  # the position of the first sample. It is later for a branch that has moved on to other data.

    def __init__(self, epoch_length: int, seed: int) -> None:
        self.epoch_length = epoch_length
        self.seed = seed

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The dataset's index at each position, and the epoch in which it is read."""
        positions = positions - self.start
        return shuffled(positions, self.epoch_length, self.seed), positions // self.epoch_length

    def start_at(self, position: int) -> None:
        self.start = position

    def length_of(self, epochs: Any) -> Any:
        """How many positions the first so many epochs have. It may be a fraction."""
        return epochs * self.epoch_length

    def epochs_in(self, length: int) -> Fraction:
        return Fraction(length, self.epoch_length)

    def epoch_at(self, position: int) -> int:
        return (position - self.start) // self.epoch_length

    def progress(self, position: int) -> dict[str, float]:
        return {"epoch": float(self.epochs_in(position - self.start))}

    def state_dict(self, position: int) -> dict[str, Any]:
        return {"kind": type(self).__name__, "start": self.start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start_at(state.get("start", 0))


class DrawnOrder(Order):
    """Each epoch is one pass over a sampler, drawn under a seed of its own. Every rank must make one."""

    def __init__(self, sampler: Any, dataset_length: int, seed: int) -> None:
        self.sampler = sampler
        self.dataset_length = dataset_length
        self.seed = seed
        self.generators = RngSet(sampler)
        self._latest: tuple[int, Any] = (-1, None)  # an epoch, and its pass
        super().__init__(len(self._pass(0)), seed)

    def _pass(self, epoch: int) -> Any:
        if epoch != self._latest[0]:
            self.generators.reseed(self.seed, "sampler", epoch)
            self._latest = epoch, self._draw(epoch, is_first=self._latest[1] is None)
        return self._latest[1]

    def _draw(self, epoch: int, is_first: bool) -> Any:
        raise NotImplementedError


class SamplerOrder(DrawnOrder):
    """The indices of a sampler's passes, which must all be as long."""

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, places = np.divmod(positions - self.start, self.epoch_length)
        return np.concatenate([self._pass(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]), epochs

    def _draw(self, epoch: int, is_first: bool) -> np.ndarray:
        name = "data.sampler"
        _set_epoch(self.sampler, epoch)
        most = max(LONGEST_PASS_WITHOUT_LENGTH * self.dataset_length + 10**6, operator.length_hint(self.sampler))
        keys = list(_one_pass(self.sampler, most, name))
        if not is_first and len(keys) != self.epoch_length:
            raise Mistake(
                f"{name} gave {self.epoch_length} indices in its first pass, and {len(keys)} in pass {epoch + 1}; "
                "every epoch must be as long."
            )
        if isinstance(keys[0], list):
            raise Mistake(f"{name} gives lists, as a batch sampler does; name it `batch_sampler`.")
        if isinstance(keys[0], tuple | str):  # The dataset has keys of its own, such as (index, resolution).
            indices = np.fromiter(keys, dtype=object)
        else:
            indices = _within(np.fromiter(map(operator.index, keys), np.int64), self.dataset_length, name)
        if is_first:
            _check_same_on_all_ranks(indices, name)
        return indices


class ListOrder(DrawnOrder):
    """The lists of a batch sampler's passes, laid end to end. A pass may have any number."""

    def __init__(self, sampler: Any, dataset_length: int, seed: int) -> None:
        super().__init__(sampler, dataset_length, seed)
        self.epoch_ends = [self.epoch_length]  # as far as they are known

    def lists_at(self, position: int, count: int) -> Iterator[tuple[np.ndarray, int]]:
        """The next lists of indices, each with its epoch."""
        for each in range(position, position + count):
            epoch = self.epoch_at(each)
            lists = self._pass(epoch)  # A sampler that has changed in this epoch may have fewer now.
            yield lists[(each - self.start - self.length_of(epoch)) % len(lists)], epoch

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the first position's list."""
        [(indices, epoch)] = self.lists_at(int(positions[0]), 1)
        return indices, np.full(len(indices), epoch)

    def length_of(self, epochs: Any) -> Any:
        whole = math.floor(epochs)
        while len(self.epoch_ends) < math.ceil(epochs):
            self._add_epoch()
        before = self.epoch_ends[whole - 1] if whole else 0
        return before if whole == epochs else before + (epochs - whole) * (self.epoch_ends[whole] - before)

    def epochs_in(self, length: int) -> Fraction:
        while self.epoch_ends[-1] < length:
            self._add_epoch()
        whole = bisect_right(self.epoch_ends, length)
        before = self.length_of(whole)
        return whole + (Fraction(length - before, self.epoch_ends[whole] - before) if length > before else Fraction())

    def epoch_at(self, position: int) -> int:
        return math.ceil(self.epochs_in(position - self.start + 1)) - 1

    def state_dict(self, position: int) -> dict[str, Any]:
        """With the ends of the epochs so far, a resume need not draw those again."""
        return super().state_dict(position) | {"epoch_ends": self.epoch_ends[: self.epoch_at(position - 1) + 1]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The saved ends hold, even if the sampler has changed since."""
        super().load_state_dict(state)
        saved = state.get("epoch_ends", [])
        if saved != self.epoch_ends[: len(saved)]:
            self.epoch_ends = list(saved)

    def _add_epoch(self) -> None:
        self.epoch_ends.append(self.epoch_ends[-1] + len(self._pass(len(self.epoch_ends))))

    def _draw(self, epoch: int, is_first: bool) -> list[np.ndarray]:
        _set_epoch(self.sampler, epoch)
        _set_epoch(getattr(self.sampler, "sampler", None), epoch)
        return lists_of(self.sampler, self.dataset_length, "data.batch_sampler", compare=is_first)


def lists_of(sampler: Any, dataset_length: int, name: str, compare: bool = True) -> list[np.ndarray]:
    """One pass over a batch sampler. To `compare` it between the ranks, every rank must call it."""
    drawn = _one_pass(sampler, LONGEST_PASS_WITHOUT_LENGTH * dataset_length + 10**4, name)
    try:
        lists = list(filter(len, (np.fromiter(map(operator.index, indices), np.int64) for indices in drawn)))
    except TypeError as error:
        raise Mistake(f"{name} must give lists of indices: {error}") from error
    if not lists:
        raise Mistake(f"{name} gives no indices.")
    joined = _within(np.concatenate(lists), dataset_length, name)
    if compare:
        _check_same_on_all_ranks([joined, np.array(list(map(len, lists)))], name)
    return lists


def _set_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)


def _one_pass(sampler: Any, most: int, name: str) -> Iterator[Any]:
    if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
        raise Mistake(f"{name} is a {type(sampler).__name__}; it must give a new pass each time it is iterated.")
    items = iter(sampler)
    if not (first := list(islice(items, 1))):
        raise Mistake(f"{name} gives no indices.")
    yield from first
    yield from islice(items, most - 1)
    if list(islice(items, 1)):
        raise Mistake(f"{name} does not end within {most} items; make it stop after one epoch.")


def _within(indices: np.ndarray, length: int, name: str) -> np.ndarray:
    if not 0 <= indices.min() <= indices.max() < length:
        raise Mistake(f"{name} gives indices from {indices.min()} to {indices.max()}, for {length} samples.")
    return indices


def _check_same_on_all_ranks(drawn: Any, name: str) -> None:
    if len(set(all_gather_object(hash_of(drawn)))) > 1:
        raise Mistake(
            f"{name} gives each rank other indices, as a DistributedSampler does. "
            "Give it the whole order: each step's samples are dealt to the ranks for you."
        )


def make_order(dataset: Any, sampler: Any, plan: BatchPlan, seed: int, gives_lists: bool = False) -> Order:
    is_mixture = isinstance(dataset, Mixture)
    if is_mixture and sampler is not None:
        raise Mistake("data.train is a Mixture, which sets its own order, so it cannot have a sampler too.")
    if is_mixture:
        return MixtureOrder(dataset, plan, seed)
    if sampler is not None:
        return (ListOrder if gives_lists else SamplerOrder)(sampler, len(dataset), seed)
    inner = (name for name, value, _ in walk(dataset, "data.train") if isinstance(value, Mixture))
    if name := next((name for name in inner if name.startswith("data.train.") and "__" not in name), None):
        raise Mistake(f"{name} is a Mixture, whose weights act only if it is data.train itself; wrap its sources.")
    return Order(len(dataset), seed)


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
            raise Mistake(f"The Mixture has no weight for {comma_list(unweighted)}; give it one, which may be 0.")


class _Weighting(NamedTuple):
    """Positions that have the same weights."""

    start: int
    weights: list[float]
    read_before: list[int]  # how many samples each source had given by `start`


class MixtureOrder(Order):
    """Deals the positions to a mixture's sources by arithmetic, so that no position needs those before it."""

    def __init__(self, mixture: Mixture, plan: BatchPlan, seed: int) -> None:
        super().__init__(len(mixture), seed)
        self.names = mixture.names
        self.lengths = [len(dataset) for dataset in mixture.datasets]  # type: ignore[arg-type]
        self.stages = [(plan.position(first_step - 1), weights) for first_step, weights in mixture.stages]
        self._plan_from(0, [0] * len(self.names))

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Indices into the sources laid end to end, and for each the epoch that its own source is in."""
        indices = np.empty_like(positions)
        epochs = np.empty_like(positions)
        which = np.searchsorted([weighting.start for weighting in self.weightings], positions, side="right") - 1
        for number in np.unique(which):
            weighting = self.weightings[number]
            places = np.flatnonzero(which == number)
            before = _deal(positions[places] - weighting.start, weighting.weights)
            after = _deal(positions[places] - weighting.start + 1, weighting.weights)
            for source, name in enumerate(self.names):
                is_its_turn = after[source] > before[source]
                read = weighting.read_before[source] + before[source][is_its_turn]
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
        sources = zip(self.names, self._read_by(position), self.lengths, strict=True)
        return super().progress(position) | {f"epoch/{name}": read / length for name, read, length in sources}

    def state_dict(self, position: int) -> dict[str, Any]:
        return super().state_dict(position) | {
            "lengths": dict(zip(self.names, self.lengths, strict=True)),
            "read": dict(zip(self.names, self._read_by(position), strict=True)),
            "position": position,
            "origin": [self.weightings[0].start, dict(zip(self.names, self.weightings[0].read_before, strict=True))],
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
        self.weightings = [_Weighting(start, weights, read_before)]
        for stage_start, weights in self.stages:
            if stage_start > start:
                self.weightings.append(_Weighting(stage_start, weights, self._read_by(stage_start)))

    def _read_by(self, position: int) -> list[int]:
        weighting = [weighting for weighting in self.weightings if weighting.start <= position][-1]
        dealt = _deal(np.array([position - weighting.start]), weighting.weights)
        return [before + int(count[0]) for before, count in zip(weighting.read_before, dealt, strict=True)]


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
            raise Mistake(f"The Mixture has a weight for {name}, but no such dataset.{did_you_mean(str(name), names)}")
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise Mistake(f"The Mixture's weight for {name} must be a number, at least 0, not {weight!r}.")
    weights = [float(stage["weights"].get(name, 0)) for name in names]
    if not any(weights):
        raise Mistake(f"The Mixture's weights from step {first_step} are all 0.")
    return int(float(first_step)), weights


def shuffled(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """The dataset index at each position. Positions 0 to length − 1 are the first epoch, and so on."""
    epochs, indices = np.divmod(positions.astype(np.uint64), np.uint64(length))
    keys = _mix(epochs + np.uint64(derive(seed, "shuffle")[0] << 32))
    side = np.uint64(math.isqrt(length) // 2 * 2 + 2)  # even, or only half of all orders could come out
    # A Feistel network permutes the cells of a square that is a little larger than the dataset. An index that
    # lands past the dataset's end is permuted again until it is inside, which keeps the whole a permutation.
    outside = np.arange(len(indices))
    while len(outside):
        left, right = np.divmod(indices[outside], side)
        key = keys[outside]
        for turn in range(ROUNDS):
            left, right = right, (left + _mix(key + right + np.uint64(turn << 40)) % side) % side
        indices[outside] = left * side + right
        outside = outside[indices[outside] >= length]
    return indices.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: every bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
