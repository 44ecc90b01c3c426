"""`evaluate`: runs a task over a validation or test split, counting each sample once on any number of processes."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from scaffold.base.findings import Finding, report
from scaffold.base.markers import SavesOwnState
from scaffold.base.patterns import is_within
from scaffold.base.torch_adapter import collectives_so_far
from scaffold.distributed.collectives import all_gather_object, all_reduce_max, world_size
from scaffold.errors import Mistake, comma_list
from scaffold.loading.batches import EvalBatches
from scaffold.loading.reading import MicroBatch
from scaffold.state.hashing import hash_of
from scaffold.state.objects import Kind
from scaffold.state.outline import outline
from scaffold.state.snapshot import is_dense
from scaffold.state.walk import Node
from scaffold.training.cross_entropy import call_with_label_counts
from scaffold.training.learner import with_split
from scaffold.training.metric_objects import MetricsInEvaluation, never
from scaffold.training.metrics import OUTPUTS, SKIPPED, RunningMeans, as_means
from scaffold.training.outputs import MicroOutputs, gather_outputs, reorder
from scaffold.training.parts import Parts
from scaffold.training.results import numbers_in
from scaffold.training.stepper import stepper_of
from scaffold.training.task import Task

log = logging.getLogger(__name__)
Split = EvalBatches | dict[str, EvalBatches] | None  # one dataset, several by name, or none
MAX_OUTLINED = 2000  # objects of the task that are watched for values collected by `forward`


class Evaluation(NamedTuple):
    """The results of evaluating one dataset, and the joined "outputs" that `summarize` was given."""

    results: dict[str, Any]
    outputs: Any


def evaluate(task: Task, batches: Split, stop: Callable[[], bool] = never) -> dict[str, Any] | None:
    """Evaluate the task, and return its metrics, images and text by name. Every rank must call it.

    For a dict of datasets, each name begins with its dataset's, as in `clean/loss`. For None, there are only the
    images and text, for which `illustrate` gets a micro-batch of the latest step.

    `stop` is called before each micro-batch. If it returns True, the evaluation ends, its changes to the task are
    undone, and the result is None.
    """
    stepper = stepper_of(task)
    stepper.follow_manual_updates()
    if batches is None:
        return _illustrate_training_batch(task)
    before = None if stop is never else stepper.snapshot()
    results: dict[str, Any] = {}
    for prefix, set_batches in sets_of(batches).items():
        evaluation = evaluate_set(task, set_batches, stop)
        if evaluation is None:
            assert before is not None
            stepper.roll_back(before)
            return None
        for name, value in evaluation.results.items():
            results[f"{prefix}{name}"] = value
    return results


def _illustrate_training_batch(task: Task) -> dict[str, Any]:
    stepper = stepper_of(task)
    if stepper.last_micro is None or getattr(task.illustrate, "__func__", None) is Task.illustrate:
        return {}
    evaluator = Evaluator(task, EvalBatches(None, 1, seed=stepper.seed, device=task.recipe.device))
    buffers = _TrainedBuffers(evaluator.parts)
    with task.evaluating():
        pictures = evaluator.illustrate(stepper.last_micro)
        with buffers.undone_after():
            return dict(pictures)


def sets_of(split: Split) -> dict[str, EvalBatches]:
    """Return the datasets of a split, each by the prefix of its results' names. A single dataset has the prefix ""."""
    if split is None:
        return {}
    if not isinstance(split, Mapping):
        return {"": split}
    sets = {}
    for name, inner_split in split.items():
        for prefix, batches in sets_of(inner_split).items():
            sets[f"{name}/{prefix}"] = batches
    return sets


def evaluate_set(task: Task, batches: EvalBatches, stop: Callable[[], bool] = never) -> Evaluation | None:
    """Evaluate one dataset. Returns None if `stop` ended the evaluation early. Every rank must call it."""
    stepper = stepper_of(task)
    stepper.settle_metrics()
    evaluator = Evaluator(task, batches)
    metrics = MetricsInEvaluation(evaluator.parts, stepper.updates_before_training)
    stepper.evaluated_metrics = metrics.evaluated
    if batches.dataset is None:  # The task makes its own samples, within `summarize`.
        stepper.rngs.reseed(batches.seed, "summarize", device=task.recipe.device)
        with task.evaluating(), metrics.summarizing():
            return Evaluation(dict(evaluator.summarize(None)), None)
    if batches.first is None:  # The dataset has no samples.
        with metrics.summarizing():
            return Evaluation({}, None)
    return _evaluate_samples(evaluator, metrics, stop)


def _evaluate_samples(
    evaluator: "Evaluator", metrics: MetricsInEvaluation, stop: Callable[[], bool]
) -> Evaluation | None:
    task = evaluator.task
    batches = evaluator.batches
    device = task.recipe.device
    means = RunningMeans()
    own_outputs: list[MicroOutputs] = []
    buffers = _TrainedBuffers(evaluator.parts)
    with task.evaluating():
        values_before = outline_if_needed(evaluator.parts)
        for micro, values in _forward_in_rounds(evaluator, metrics, stop):
            if micro is None:
                return None
            means.add(as_means(values, micro.size), micro.start)
            if micro.skipped:
                means.add({SKIPPED: micro.skipped}, micro.start)
            if OUTPUTS in values:
                own_outputs.append(MicroOutputs.of(micro, values[OUTPUTS]))
        outputs = gather_outputs(own_outputs, device)
        if batches.lists:  # A batch sampler chose the order.
            indices = np.concatenate(list(batches.lists.values()))
            outputs = reorder(outputs, np.argsort(indices).tolist())
        values_after = outline_if_needed(evaluator.parts)
        pictures = evaluator.illustrate()
        with torch.autocast(device.type, enabled=False), buffers.undone_after(), metrics.summarizing():
            summary = evaluator.summarize(outputs)
    if world_size() > 1:
        _check_ranks_agree(summary, values_before, values_after)
    return Evaluation({**means.flush(), **summary, **pictures}, outputs)


class Evaluator:
    """Calls a task's methods on one dataset, with the same random numbers in every evaluation."""

    def __init__(self, task: Task, batches: EvalBatches) -> None:
        self.task = task
        self.batches = batches
        self.parts = Parts.of(task)

    def first_micro_batch(self) -> MicroBatch:
        """Return the dataset's first micro-batch, on the device."""
        first = self.batches.first
        if first is None:
            raise Mistake(f"{self.batches.name} is empty.")
        return self.batches.move(first)

    def forward(self, micro: MicroBatch) -> Mapping[str, Any]:
        """Call the task's `forward`."""
        method = with_split(self.task.forward, self.batches.split)
        if self.task.recipe.rules >= 2:
            method = functools.partial(call_with_label_counts, method)
        return self._call(method, micro, "eval", micro.start)

    def illustrate(self, micro: MicroBatch | None = None) -> Mapping[str, Any]:
        """Call the task's `illustrate`, by default on the dataset's first micro-batch."""
        method = with_split(self.task.illustrate, self.batches.split)
        pictures = self._call(method, micro or self.first_micro_batch(), "illustrate")
        if not isinstance(pictures, Mapping):
            raise Mistake(f"The task's `illustrate` must return a dict by name, not a {type(pictures).__name__}.")
        return pictures

    def predict(self, micro: MicroBatch) -> Any:
        """Call the task's `predict`."""
        return self._call(with_split(self.task.predict, self.batches.split), micro, "predict", micro.start)

    def summarize(self, outputs: Any) -> Mapping[str, Any]:
        """Call the task's `summarize`."""
        return with_split(self.task.summarize, self.batches.split)(outputs)

    def _call(self, method: Callable[[Any], Any], micro: MicroBatch, *seed_key: int | str) -> Any:
        stepper_of(self.task).rngs.reseed(self.batches.seed, *seed_key, device=self.task.recipe.device)
        try:
            result = method(micro.data)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and _works_with_gradients(method, micro.data):
                raise Mistake(
                    "The task needs gradients in an evaluation, where they are off. "
                    "Put those lines in `with torch.enable_grad():`."
                ) from error
            raise
        for learner in self.parts.learners.values():
            learner.strategy.end_evaluation_pass()
        return result


def _works_with_gradients(method: Callable[[Any], Any], data: Any) -> bool:
    try:
        with torch.enable_grad():
            method(data)
    except Exception:
        return False
    return True


def _forward_in_rounds(
    evaluator: Evaluator, metrics: MetricsInEvaluation, stop: Callable[[], bool]
) -> Iterator[tuple[MicroBatch | None, Mapping[str, Any]]]:
    """Yield each of this rank's micro-batches with the result of `forward`, or `(None, {})` if any rank must stop.

    The ranks advance together, one micro-batch a round. If `forward` makes a collective call, as it does under FSDP, a
    rank that has no samples in a round must still join in. It reruns the first micro-batch, and discards the result.
    """
    micros = iter(evaluator.batches)
    has_collectives = None  # unknown until the first forward pass
    while True:
        micro = next(micros, None)
        has_samples = micro is not None and micro.size > 0
        any_has_micro, any_has_samples, any_must_stop = all_reduce_max(micro is not None, has_samples, stop())
        if any_must_stop:
            yield None, {}
        if any_must_stop or not any_has_micro:
            return
        collectives_before = collectives_so_far()
        values: Mapping[str, Any] = {}
        if micro is not None and has_samples:
            values = evaluator.forward(micro)
        elif any_has_samples and has_collectives is not False:
            with metrics.updates_discarded():
                evaluator.forward(evaluator.first_micro_batch())
        if any_has_samples and not has_collectives:
            has_collectives = collectives_so_far() > collectives_before
        if micro is not None:
            yield micro, values


def outline_if_needed(parts: Parts) -> dict[str, str]:
    """Summarize the task's values, if there are several ranks and a `summarize` that could read them."""
    task = parts.task
    if world_size() == 1 or getattr(task.summarize, "__func__", None) is Task.summarize:
        return {}
    metric_ids = set(map(id, parts.metrics.values()))  # torchmetrics sum their own state over the ranks.

    def is_irrelevant(node: Node) -> bool:
        if node.kind is Kind.DATASET or id(node.value) in metric_ids:
            return True
        return isinstance(node.value, nn.Parameter | SavesOwnState)

    return outline(task, "task", limit=MAX_OUTLINED, ignore=is_irrelevant)


def _check_ranks_agree(summary: Mapping[str, Any], before: dict[str, str], after: dict[str, str]) -> None:
    """Report a `summarize` whose result depends on the rank, because `forward` collected values on the task."""
    changed = [name for name, text in after.items() if before.get(name, text) != text]
    by_rank = all_gather_object((changed, numbers_in(summary)))
    _, main_numbers = by_rank[0]
    collected: list[str] = []
    ranks_disagree = False
    for rank_changed, numbers in by_rank:
        for name in rank_changed:
            if not is_within(name, collected):
                collected.append(name)
        for key, expected in main_numbers.items():
            if abs(numbers.get(key, expected) - expected) > 1e-4 * abs(expected):
                ranks_disagree = True
    if collected and ranks_disagree:
        message = (
            f"`summarize` gives a different result on each rank, since {comma_list(collected, 3)} has only one rank's "
            'samples. Have `forward` return them under "outputs" instead.'
        )
        report(Finding("rank_dependent_metric", message))


class _TrainedBuffers:
    """Undoes what an evaluation's forward passes do to the saved buffers of the trained modules.

    A pass in training mode would otherwise move BatchNorm's statistics towards the validation set.
    """

    def __init__(self, parts: Parts) -> None:
        self.modules = [learner.module for learner in parts.learners.values()]
        self.before = {key: buffer.clone() for key, buffer in self._buffers().items()}

    @contextmanager
    def undone_after(self) -> Iterator[None]:
        """After the block, restore each buffer that had changed before it, unless the block itself has set that one."""
        changed = {}
        for key, buffer in self._buffers().items():
            if self._has_changed(key, buffer):
                changed[key] = hash_of(buffer)
        yield
        if not changed:
            return
        undone = []
        for key, buffer in self._buffers().items():
            if key in changed and hash_of(buffer) == changed[key]:
                buffer.copy_(self.before[key])
                undone.append(key[1])
        if undone:
            _log_once(f"An evaluation changes the buffers {comma_list(undone, 3)}. That is undone after each one.")

    def _buffers(self) -> dict[tuple[int, str], Tensor]:
        """Return the persistent buffers, by the module's index and the buffer's name."""
        buffers = {}
        for index, module in enumerate(self.modules):
            named = dict(module.named_buffers())
            if not named:
                continue
            for name in module.state_dict():
                if is_dense(named.get(name)):
                    buffers[index, name] = named[name]
        return buffers

    def _has_changed(self, key: tuple[int, str], buffer: Tensor) -> bool:
        before = self.before.get(key, buffer)
        if before.shape != buffer.shape or before.equal(buffer):
            return False
        return hash_of(before) != hash_of(buffer)  # `equal` is False for a NaN that has not changed.


@functools.cache
def _log_once(message: str) -> None:
    log.info("%s", message)
