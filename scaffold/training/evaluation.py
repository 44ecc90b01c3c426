"""Scoring a split: its means, its "outputs" joined for `summarize`, and the numbers, images and text in the results."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from scaffold.base.torch_adapter import collectives_so_far
from scaffold.distributed.collectives import all_gather_object, all_reduce_max, world_size
from scaffold.errors import Mistake, comma_list
from scaffold.images import CHANNELS, pixels
from scaffold.loading.batches import EvalBatches
from scaffold.loading.reading import MicroBatch
from scaffold.nested import detach, gather, to_device, to_numpy
from scaffold.nested.tree import back_to_device, copied, gather_rule, paths_on_device, split
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import Snapshot, is_dense
from scaffold.state.walk import walk
from scaffold.training.learner import Learner, with_split
from scaffold.training.metric_objects import MetricsInEvaluation, never, settle_metrics
from scaffold.training.metrics import OUTPUTS, SKIPPED, RunningMeans, as_means
from scaffold.training.task import Task, generators_of

log = logging.getLogger(__name__)
Split = EvalBatches | dict[str, EvalBatches] | None


class Evaluation(NamedTuple):
    results: dict[str, Any]
    outputs: Any


class _MicroOutputs(NamedTuple):
    start: int  # its place in the split
    samples: int
    value: Any
    on_device: list[str]

    @classmethod
    def of(cls, micro: MicroBatch, outputs: Any) -> Self:
        """It takes a copy, since the next pass may reuse a tensor, and one from a loader worker holds a file open."""
        return cls(micro.start, micro.size, copied(to_device(detach(outputs), "cpu")), paths_on_device(outputs))


def evaluate(task: Task, batches: Split, stop: Callable[[], bool] = never) -> dict[str, Any] | None:
    """The task's numbers, images and text. Every rank must call it.

    If `stop` cuts it short, the result is None, and what it has changed on the task is undone.

    For a dict of sets, each result's name begins with its set's, as in `clean/loss`.
    """
    results: dict[str, Any] = {}
    before = None if stop is never else snapshot_before_evaluation(task)
    for prefix, set_batches in sets_of(batches).items():
        evaluation = evaluate_set(task, set_batches, stop)
        if evaluation is None:
            assert before
            undo_evaluation(before)
            return None
        results |= {f"{prefix}{name}": value for name, value in evaluation.results.items()}
    return results


def snapshot_before_evaluation(task: Task) -> Snapshot:
    """It leaves out what takes long to copy, and what evaluations do not change: weights, and a long buffer's items."""
    settle_metrics(task)
    return Snapshot(task, lambda array: not isinstance(array, torch.nn.Parameter), most_items=10_000)


def undo_evaluation(before: Snapshot) -> None:
    settle_metrics(before.task)
    before.roll_back()


def sets_of(split: Split) -> dict[str, EvalBatches]:
    """The sets of a split, by what the names of their results begin with."""
    if isinstance(split, Mapping):
        return {f"{name}/{inner}": batches for name in split for inner, batches in sets_of(split[name]).items()}
    return {} if split is None else {"": split}


def evaluate_set(task: Task, batches: EvalBatches, stop: Callable[[], bool] = never) -> Evaluation | None:
    """The results and the gathered outputs of one set, or None if `stop` cut it short. Every rank must call it."""
    metrics = MetricsInEvaluation(task)
    if batches.dataset is None:  # The task makes its own samples, all within `summarize`.
        generators_of(task).reseed(batches.seed, "summarize", device=task.recipe.device)
        with task.evaluating(), metrics.summarizing():
            return Evaluation(dict(with_split(task.summarize, batches.split)(None)), None)
    if batches.first is None:
        with metrics.summarizing():
            return Evaluation({}, None)
    device = task.recipe.device
    evaluator = Evaluator(task, batches)
    means = RunningMeans()
    outputs: list[_MicroOutputs] = []
    buffers = _TrainedBuffers(task)
    with task.evaluating():
        tallies = _tallies(task)
        for micro, values in _forward_in_step(evaluator, metrics, stop):
            if micro is None:
                return None
            means.add(as_means(values, micro.size) | ({SKIPPED: micro.skipped} if micro.skipped else {}), micro.start)
            if OUTPUTS in values:
                outputs.append(_MicroOutputs.of(micro, values[OUTPUTS]))
        batches.check_pass()
        all_outputs = _gather_outputs(outputs, device)
        if batches.lists:
            all_outputs = _reordered(all_outputs, np.argsort(np.concatenate(list(batches.lists.values()))).tolist())
        collected = [name for name, tally in _tallies(task).items() if tally != tallies.get(name)]
        pictures = evaluator.illustrate()
        with torch.autocast(device.type, enabled=False), buffers.undone_after(), metrics.summarizing():
            summary = with_split(task.summarize, batches.split)(all_outputs)
    if world_size() > 1:
        _check_ranks_agree(summary, collected)
    return Evaluation({**means.flush(), **summary, **pictures}, all_outputs)


def _tallies(task: Task) -> dict[str, Any]:
    """On several processes: the task's and the model's numbers and the lengths of their lists, by name."""
    tallies: dict[str, Any] = {}
    for owner, holder in (("task", task), ("model", task.model)) if world_size() > 1 else ():
        for name, value in vars(holder).items():
            if isinstance(value, list | dict | set | deque):
                items = value.values() if isinstance(value, dict) and len(value) < 100 else ()
                tallies[f"{owner}.{name}"] = len(value), [len(item) for item in items if isinstance(item, list)]
            elif isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() < 10_000):
                tallies[f"{owner}.{name}"] = hash_of(value)
    return tallies


def _check_ranks_agree(summary: Mapping[str, Any], collected: list[str]) -> None:
    """What `forward` collects on the task is of one rank's samples, unless `summarize` gathers it itself."""
    by_rank = all_gather_object((collected, numbers_in(summary)))
    names = comma_list(dict.fromkeys(name for changed, _ in by_rank for name in changed), 3)
    first = by_rank[0][1]
    pairs = [(value, other.get(key, value)) for _, other in by_rank for key, value in first.items()]
    if names and any(abs(theirs - ours) > 1e-4 * abs(ours) for ours, theirs in pairs):
        _say_once(
            f"`summarize` gives each rank another result, and rank 0's is logged. {names} has only one rank's "
            'samples; have `forward` return them under "outputs" instead.',
            logging.WARNING,
        )


class Evaluator:
    """Calls a task's code on one set, with random draws that are the same in every evaluation."""

    def __init__(self, task: Task, batches: EvalBatches) -> None:
        self.task = task
        self.batches = batches
        self.learners = task.parts(Learner).values()

    def forward(self, micro: MicroBatch | None = None) -> Mapping[str, Any]:
        micro = micro or self.first()
        return self._call(self.task.forward, micro, "eval", micro.start)

    def illustrate(self) -> Mapping[str, Any]:
        pictures = self._call(self.task.illustrate, self.first(), "illustrate")
        if not isinstance(pictures, Mapping):
            raise Mistake(f"The task's `illustrate` must return a dict by name, not a {type(pictures).__name__}.")
        return pictures

    def first(self) -> MicroBatch:
        if (first := self.batches.first) is None:
            raise Mistake(f"{self.batches.name} is empty.")
        return self.batches.move(first)

    def _call(self, method: Callable[[Any], Any], micro: MicroBatch, *key: int | str) -> Any:
        generators_of(self.task).reseed(self.batches.seed, *key, device=self.task.recipe.device)
        method = with_split(method, self.batches.split)
        try:
            result = method(micro.data)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and _works_with_gradients(method, micro.data):
                raise Mistake(
                    "The task needs gradients in an evaluation, where they are off. "
                    "Put those lines in `with torch.enable_grad():`."
                ) from error
            raise
        for learner in self.learners:
            learner.strategy.end_evaluation_pass()
        return result


def _works_with_gradients(method: Callable[[Any], Any], data: Any) -> bool:
    with suppress(Exception), torch.enable_grad():
        method(data)
        return True
    return False


class _TrainedBuffers:
    """The saved buffers of the trained modules, which a pass in training mode would move towards the scored split."""

    def __init__(self, task: Task) -> None:
        self.modules = [learner.module for learner in task.parts(Learner).values()]
        self.before = {place: buffer.clone() for place, buffer in self._buffers().items()}

    @contextmanager
    def undone_after(self) -> Iterator[None]:
        """What has changed so far is put back after the block, unless the block sets it, as it may a threshold."""
        moved = {place: buffer.clone() for place, buffer in self._buffers().items() if self._has_moved(place, buffer)}
        yield
        buffers = self._buffers() if moved else {}
        undone = [place for place in moved if place in buffers and hash_of(buffers[place]) == hash_of(moved[place])]
        for place in undone:
            buffers[place].copy_(self.before[place])
        if undone:
            names = comma_list((name for _, name in undone), 3)
            _say_once(f"An evaluation changes the buffers {names}. That is undone after each one.")

    def _buffers(self) -> dict[tuple[int, str], torch.Tensor]:
        buffers: dict[tuple[int, str], torch.Tensor] = {}
        for number, module in enumerate(self.modules):
            if named := {name: buffer for name, buffer in module.named_buffers() if is_dense(buffer)}:
                buffers |= {(number, name): named[name] for name in module.state_dict() if name in named}
        return buffers

    def _has_moved(self, place: tuple[int, str], buffer: torch.Tensor) -> bool:
        before = self.before.get(place, buffer)
        return before.shape == buffer.shape and not before.equal(buffer) and hash_of(before) != hash_of(buffer)


@functools.cache
def _say_once(message: str, level: int = logging.INFO) -> None:
    log.log(level, "%s", message)


def numbers_in(results: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """An evaluation's numbers, as opposed to its text and images. A vector or table gives one for each cell."""
    numbers: dict[str, float] = {}
    for name, value in results.items():
        if is_media(value):
            continue
        try:
            for index, cell in np.ndenumerate(to_numpy(value)):
                numbers["/".join([prefix + name, *map(str, index)])] = float(cell)
        except (TypeError, ValueError):
            kind = type(value).__name__
            raise Mistake(f"The task's result {name!r} is a {kind}, not a number, an image or text.") from None
    return numbers


def images_in(results: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An evaluation's images as H×W×C uint8. Each may be H×W, H×W×C or C×H×W."""
    images = {}
    for name, value in results.items():
        if not is_media(value) or isinstance(value, str):
            continue
        is_channels_first = value.ndim == 3 and value.shape[0] in CHANNELS and value.shape[2] not in CHANNELS
        try:
            images[name] = pixels(np.moveaxis(to_numpy(value), 0, 2) if is_channels_first else value)
        except ValueError:
            raise Mistake(
                f"The task's image {name!r} has shape {tuple(value.shape)}. It must be H×W, H×W×C or C×H×W with "
                "1, 3 or 4 channels; scaffold.images.grid makes one of several."
            ) from None
    return images


def is_media(result: Any) -> bool:
    """Whether a result is text or an image. A table of integers wider than uint8, such as counts, is not."""
    if isinstance(result, torch.Tensor | np.ndarray) and result.ndim >= 2:
        return "uint8" in str(result.dtype) or "int" not in str(result.dtype)
    return isinstance(result, str)


def _forward_in_step(
    evaluator: Evaluator, metrics: MetricsInEvaluation, stop: Callable[[], bool]
) -> Iterator[tuple[MicroBatch | None, Mapping[str, Any]]]:
    """Each of this rank's micro-batches with its values, and at last (None, {}) if any rank was told to stop.

    The ranks go round by round. If `forward` makes a collective, as it does under FSDP, a rank that has no
    samples in a round must join in all the same. It then runs the first micro-batch again, and drops the result.
    """
    micros = iter(evaluator.batches)
    has_collectives = None  # It is not known before a forward pass.
    while True:
        micro = next(micros, None)
        anyone_has_more, anyone_has_samples, anyone_stopped = all_reduce_max(
            micro is not None, micro is not None and micro.size > 0, stop()
        )
        if anyone_stopped:
            yield None, {}
        if anyone_stopped or not anyone_has_more:
            return
        collectives_before = collectives_so_far()
        values: Mapping[str, Any] = {}
        if micro is not None and micro.size:
            values = evaluator.forward(micro)
        elif anyone_has_samples and has_collectives is not False:
            with metrics.kept():
                evaluator.forward()
        if anyone_has_samples and not has_collectives:
            has_collectives = collectives_so_far() > collectives_before
        if micro is not None:
            yield micro, values


def _gather_outputs(own: list[_MicroOutputs], device: torch.device) -> Any:
    """Every rank's outputs, joined in the order of the split; None if there are none. Every rank must call it.

    Tensors that `forward` returned on the CPU stay there, and the others go to `device`.
    """
    micros = [micro for rank_micros in all_gather_object(own) for micro in rank_micros]
    micros.sort(key=lambda micro: micro.start)
    if not micros:
        return None
    values = [back_to_device(micro.value, micro.on_device, device) for micro in micros]
    return _join(values, [micro.samples for micro in micros], device)


def _reordered(outputs: Any, order: list[int]) -> Any:
    """From a batch sampler's order into the set's, wherever there is an entry for each sample."""
    if isinstance(outputs, torch.Tensor | np.ndarray):
        return outputs[order] if outputs.shape[:1] == (len(order),) else outputs
    if isinstance(outputs, list) and len(outputs) == len(order):
        return [outputs[place] for place in order]
    node = split(outputs)
    return node.rebuild({key: _reordered(child, order) for key, child in node.children.items()}) if node else outputs


def _join(values: list[Any], sizes: list[int], device: torch.device) -> Any:
    """As `gather` does, but what has an entry for each sample and cannot be stacked becomes one list of them."""
    first = values[0]
    if gather_rule(first) or any(type(value) is not type(first) for value in values):
        return _gather(values, device)
    if _is_per_sample(values, sizes):
        return [entry for value in values for entry in value]
    node = split(first) if isinstance(first, Mapping) or type(first) in (list, tuple) or _is_record(first) else None
    children = [split(value).children for value in values] if node else []  # type: ignore[union-attr]
    is_plain_list = isinstance(first, list) and all(isinstance(entry, str | int | float) for entry in first)
    if node is None or is_plain_list or any(other.keys() != node.children.keys() for other in children):
        return _gather(values, device)
    return node.rebuild({key: _join([other[key] for other in children], sizes, device) for key in node.children})


def _gather(values: list[Any], device: torch.device) -> Any:
    """An object of the user's own class is sent whole, so its tensors arrive on the GPU of the rank that made them."""
    is_on_gpu = any(isinstance(part, torch.Tensor) and not part.is_cpu for _, part, _ in walk(values[0], ""))
    return gather(values, device if is_on_gpu else None)


def _is_per_sample(values: list[Any], sizes: list[int]) -> bool:
    first = values[0]
    if isinstance(first, torch.Tensor | np.ndarray):  # such as generated ids, padded to each micro-batch's longest
        is_uneven = len({value.shape[1:] for value in values}) > 1
        return is_uneven and [value.shape[:1] for value in values] == [(size,) for size in sizes]
    if type(first) not in (list, tuple):
        return False
    if len({len(value) for value in values}) > 1:  # Columns would be as many in each micro-batch.
        return True
    if [len(value) for value in values] != sizes:
        return False
    pairs = [(entry, size) for value, size in zip(values, sizes, strict=True) for entry in value]
    if type(first) is tuple:  # A tuple is of columns, unless it holds what no column is.
        return all(isinstance(entry, Mapping | str) and not _could_be_column(entry, size) for entry, size in pairs)
    if all(_could_be_column(entry, size) for entry, size in pairs):
        log.warning(
            'The "outputs" hold a list of %d items that each have %d rows, as many as a micro-batch has samples. '
            "It is taken for a list of columns. Return a tuple for columns, or stack the samples into one tensor.",
            *(sizes[0], sizes[0]),
        )
        return False
    return True


def _could_be_column(entry: Any, samples: int) -> bool:
    if isinstance(entry, Mapping):
        return all(_could_be_column(value, samples) for value in entry.values())
    if isinstance(entry, torch.Tensor | np.ndarray):
        return entry.shape[:1] == (samples,)
    return isinstance(entry, list) and len(entry) == samples


def _is_record(value: Any) -> bool:
    is_named_tuple = hasattr(value, "_fields") and not isinstance(value, torch.nn.utils.rnn.PackedSequence)
    return is_named_tuple or hasattr(value, "__dataclass_fields__")
