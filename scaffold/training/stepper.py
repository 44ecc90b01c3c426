"""Defines `Stepper`, which does the library's work before and after the user's code in a step or an evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from scaffold.base.markers import Handle
from scaffold.loading.batch import Batch
from scaffold.loading.reading import MicroBatch
from scaffold.state.packed_weights import weight_formats_kept
from scaffold.state.rngs import RngSet
from scaffold.state.snapshot import Snapshot
from scaffold.training.learner import Learner
from scaffold.training.metric_objects import EvaluatedMetric, settle
from scaffold.training.parts import Parts

MAX_ITEMS_IN_SNAPSHOT = 10_000  # A longer container is assumed to be a replay buffer, which evaluations only read.


class Stepper(Handle):
    """Begins and ends a task's steps and evaluations. Each task has one, which `stepper_of` returns."""

    def __init__(self, task: Any) -> None:
        self.task = task
        self.batch: Batch | None = None  # the batch of the step in progress, or None between steps
        self.last_values: Mapping[str, Any] = {}  # what the last `train_step` returned
        self.evaluated_metrics: list[EvaluatedMetric] = []  # torchmetrics that still hold the last evaluation's samples
        self.updates_before_training: dict[str, int] | None = None  # of each torchmetric, as this launch's steps began
        self.last_micro: MicroBatch | None = None  # from the latest step, to illustrate if there is no validation set
        self.seed = 0  # the run's, once a step has begun
        self._calls_task_step = False  # in the step in progress
        self._has_followed_updates = False
        self._rngs: RngSet | None = None
        self._learners: list[Learner] = []  # found at the first step
        self._frozen_for_now: list[nn.Parameter] | None = None  # the parameters that train only after `freeze_until`

    @property
    def rngs(self) -> RngSet:
        """The RNGs to seed before the task's code runs: the global ones, and those that the task holds."""
        return self._rngs or self.find_rngs()

    def find_rngs(self, salt: str = "") -> RngSet:
        """Search the task for RNGs. A run does this right after the constructor, so all launches find the same RNGs."""
        # An IterableDataset's RNGs are seeded by whatever reads it.
        self._rngs = RngSet(self.task, self.task.state_dict, stop_at=(IterableDataset, Stepper), salt=salt)
        return self._rngs

    def begin(self, batch: Batch) -> None:
        """Begin a step, unless it has begun already.

        A run calls this before it hands out the batch, since the user's loop may step the optimizer without calling
        `Task.step`. Outside a run, `Task.step` is the first to call it.
        """
        if self.batch is not None and self.batch.record is batch.record:
            return
        self.batch = batch
        batch.record.rngs = self.rngs
        self.seed = batch.seed
        if batch.micros:
            self.last_micro = batch.micros[0]
        self.settle_metrics()
        if not self._learners:
            parts = Parts.of(self.task)
            self._learners = list(parts.learners.values())
            self.updates_before_training = {
                name: getattr(each, "update_count", 0) for name, each in parts.metrics.items()
            }
        self._calls_task_step = False
        self._has_followed_updates = False
        self._unfreeze_if_due(batch.step)
        if self.task.ema:
            self.task.ema.follow_unfreezing()
        for learner in self._learners:
            learner.begin_step(batch)

    def prepare_train_step(self, batch: Batch, reseed: bool) -> None:
        """Prepare the learners and the EMA for `train_step`.

        Set `reseed` if `train_step` may use random numbers outside `Learner.update`, which seeds the RNGs itself.
        """
        recipe = self.task.recipe
        self._calls_task_step = True
        for learner in self._learners:
            learner.prepare_manual_steps()
        if reseed:
            key: tuple[int | str, ...] = (batch.seed, "step", batch.step)
            # Each rank gets its own random numbers, unless the result must not depend on the number of ranks.
            if batch.start and not recipe.exact and recipe.rules >= 2:
                key += (batch.start,)
            self.rngs.reseed(*key, device=recipe.device)
        if self.task.ema:
            self.task.ema.follow_unfreezing()

    def skip(self, batch: Batch) -> None:
        """Leave out all updates of a step that `skip_steps` lists."""
        for learner in self._learners:
            learner.prepare_manual_steps()
            learner.skip(batch)

    def end(self, batch: Batch, values: Mapping[str, Any]) -> None:
        """End a step: update the EMA, copy rank 0's buffers to the other ranks, and advance the schedules."""
        self._follow_updates(batch)
        for learner in self._learners:
            learner.end_step()
        self.batch = None
        self.last_values = dict(values)

    def follow_manual_updates(self) -> None:
        """Bring the EMA and the buffers up to date, if the loop has made this step's updates without `Task.step`."""
        batch = self.batch
        if batch is not None and batch.record.updates and not self._calls_task_step and self.task.recipe.rules >= 2:
            self._follow_updates(batch)

    def end_manual_step(self) -> None:
        """End a step for which the loop did not call `Task.step`."""
        self.follow_manual_updates()
        for learner in self._learners:
            learner.end_step()
        self.batch = None
        self.last_values = {}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within the block, the task is in eval mode, with the weights to evaluate and no gradients."""
        task = self.task
        parts = Parts.of(task)
        with ExitStack() as undo:
            undo.enter_context(_eval_mode(list(parts.modules.values())))
            undo.enter_context(weight_formats_kept(parts.modules.values()))
            for learner in parts.learners.values():
                undo.enter_context(learner.evaluation_weights())
            if task.ema:
                undo.enter_context(task.ema.applied())
            undo.enter_context(torch.no_grad())
            for learner in parts.learners.values():
                undo.enter_context(learner.strategy.evaluating())
            if task.recipe.compile:
                # An evaluation's shapes would use up the number of recompilations that torch allows.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(task.learner.autocast())
            yield

    def settle_metrics(self) -> None:
        """Remove the last evaluation's samples from the task's torchmetrics. Until this call, the loop can use them."""
        if self.evaluated_metrics:
            settle(self.evaluated_metrics)
            self.evaluated_metrics = []

    def snapshot(self) -> Snapshot:
        """Record the task's state before an evaluation that may have to be undone with `roll_back`.

        Parameters are left out, because they take long to copy and evaluations do not change them.
        """
        self.settle_metrics()
        return Snapshot(self.task, lambda array: not isinstance(array, nn.Parameter), MAX_ITEMS_IN_SNAPSHOT)

    def roll_back(self, snapshot: Snapshot) -> None:
        """Undo whatever has changed in the task since `snapshot` was taken."""
        self.settle_metrics()
        snapshot.roll_back()

    def _follow_updates(self, batch: Batch) -> None:
        if self._has_followed_updates:
            return
        self._has_followed_updates = True
        record = batch.record
        was_skipped = record.skipped_updates >= max(record.updates, 1)
        if self.task.ema and not was_skipped:
            self.task.ema.update(batch.step)
        for learner in self._learners:
            learner.strategy.sync_buffers()

    def _unfreeze_if_due(self, step: int) -> None:
        recipe = self.task.recipe
        if recipe.freeze_until is None or step <= recipe.freeze_until:
            return
        if self._frozen_for_now is None:
            named = self.task.model.named_parameters()
            self._frozen_for_now = [parameter for name, parameter in named if name in recipe.frozen_names]
        for parameter in self._frozen_for_now:
            parameter.requires_grad_(True)


def stepper_of(task: Any) -> Stepper:
    """Return the task's `Stepper`, which is created at the first call."""
    stepper = getattr(task, "_stepper", None)
    if stepper is None or stepper.task is not task:  # A copied task still has the original's stepper.
        stepper = Stepper(task)
        object.__setattr__(task, "_stepper", stepper)
    return stepper


@contextmanager
def _eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Put the modules in eval mode, and afterwards give each submodule the mode that it had."""
    modes = []
    for module in modules:
        for submodule in module.modules():
            modes.append((submodule, submodule.training))
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for submodule, was_training in modes:
            submodule.train(was_training)
