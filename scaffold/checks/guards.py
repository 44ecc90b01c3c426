"""Where a run could differ from the user's plain loop and cannot be made right: saying so, and what it has decided.

Each guard runs around a launch's first step or at a save, and costs other steps nothing. Every rank must call it.
"""

import logging
import pickle
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset

from scaffold.base.formats import flatten
from scaffold.base.patterns import is_within
from scaffold.building.data import Data
from scaffold.checks.loss_reduction import LossReduction, find_how_loss_is_cut
from scaffold.checks.overlap import check_shards
from scaffold.config.resolve import EPOCHS
from scaffold.distributed.collectives import all_gather_object, broadcast_object, world_size
from scaffold.errors import comma_list
from scaffold.loading.reading import MicroBatch
from scaffold.nested.tree import copied, to_device
from scaffold.state.hashing import hash_of
from scaffold.state.objects import OPAQUE, kind_of
from scaffold.state.walk import walk
from scaffold.training import Batch, Learner, Task
from scaffold.training.evaluation import sets_of
from scaffold.training.rates import TO_ADD_PARAMETERS
from scaffold.training.task import generators_of

log = logging.getLogger(__name__)
SAMPLES_COMPARED = 8
MICROS_CUT = 3


class Guards:
    def __init__(self, task: Task, data: Data) -> None:
        self.task = task
        self.data = data
        self.cuts_each_launch = False  # as `scaffold check` does. Otherwise only a run's first step is tried.
        self.cut = LossReduction.MEAN_OF_SAMPLES  # what that has shown of the loss
        self._to_cut: list[MicroBatch] = []
        self._have_replicas_differed = False
        self._has_named_untrained = False
        self._as_workers_have_it: dict[str, str] = {}  # the training set

    def check_config(self, config: DictConfig, written: dict[str, Any]) -> None:
        """For a new run, once `config` is resolved."""
        arguments = flatten({section: written[section] for section in ("task", "model", "optimizer", "schedule")})
        in_epochs = [key for key, typed in arguments.items() if key.startswith("schedule.") and typed == "${epochs}"]
        if in_epochs and config.steps != config.epochs and not any("per_epoch" in key for key in arguments):
            log.warning(
                "%s is the number of epochs, but a schedule counts steps; write ${steps}.", comma_list(in_epochs)
            )
        resolved = flatten({section: dict(config[section].items_ex(resolve=False)) for section in ("task", "model")})
        for key, value in resolved.items():
            if EPOCHS.fullmatch(str(arguments.get(key))) and isinstance(value, int):
                log.info(
                    "%s=%s is read as %d steps. Annotate the argument as str if it is text.", key, arguments[key], value
                )
        is_scored = config.steps and config.diagnose.eval_batches is None  # in earnest, as under debug=quick it is not
        if config.ema and is_scored and not config.ema_warmup and (share := config.ema**config.steps) > 0.5:
            log.warning(
                "With ema=%s, the average that is scored will still be %.0f%% the first weights after all %d steps. "
                "Set ema_warmup=true, or a lower ema.",
                *(config.ema, 100 * share, config.steps),
            )

    def before_reading(self, done: int) -> None:
        """Once the training data is at its place, and before its first batch is asked for."""
        source: Any = self.data.train.source
        if done >= self.data.train.steps:
            return
        if world_size() > 1:
            _check_same_data("data.train", self.data.train.dataset, lambda: source.peek_samples(done, SAMPLES_COMPARED))
            for batches in sets_of(self.data.val).values():
                _check_same_data(batches.name, batches.dataset, partial(batches.peek_samples, SAMPLES_COMPARED))
        self._as_workers_have_it = self._copied_by_workers()
        if not done:
            for stream in self.data.streams():
                check_shards(stream)

    def before_first_step(self, batch: Batch) -> None:
        if batch.step == 1:
            self._say_what_is_decided()
        if batch.step == 1 or self.cuts_each_launch:
            self._to_cut = copied(batch.micros[:MICROS_CUT])  # The step may change them.

    def after_first_step(self, batch: Batch) -> None:
        self.check_weights(batch.step)
        micros, self._to_cut = self._to_cut, []
        if (batch.step == 1 or self.cuts_each_launch) and broadcast_object(batch.has_lone_loss):
            self._check_cut(micros)

    def check_weights(self, step: int) -> None:
        self._check_replicas(step)
        if not self._has_named_untrained:
            self._check_all_is_trained()
        if self._as_workers_have_it:
            self._check_workers_are_up_to_date()

    def _copied_by_workers(self) -> dict[str, str]:
        train = self.data.train
        if not train.workers or isinstance(train.dataset, IterableDataset) or hasattr(train.dataset, "set_epoch"):
            return {}
        return {name: hash_of(value) for name, value in _outline(train.dataset, 300, with_shared=False).items()}

    def _check_workers_are_up_to_date(self) -> None:
        then, now = self._as_workers_have_it, self._copied_by_workers()
        changed = [f"data.train{name}" for name in then if now.get(name, then[name]) != then[name]]
        if changed:
            self._as_workers_have_it = {}
            log.warning(
                "%s has changed, but the loader's workers keep the copy that they began with. Derive it in the "
                "dataset's `set_epoch`, keep it on the task, or set batch.workers=0.",
                comma_list(changed, 3),
            )

    def _check_all_is_trained(self) -> None:
        """A module that gets no gradient, such as an average that the task keeps, needs no optimizer."""
        task = self.task
        learners = task.parts(Learner).values()
        trained = self._optimized()
        gained = [name for learner in learners for name, each in learner.untrained().items() if each not in trained]
        trained.update(weight for learner in learners for weight in learner.module.parameters())
        held = {name: [value] for name, value in vars(task).items() if isinstance(value, nn.Parameter)}
        held |= {name: list(module.parameters()) for name, module in task.parts(nn.Module).items()}
        beside = [name for name in held if any(each.grad is not None and each not in trained for each in held[name])]
        if gained:
            log.warning("Nothing trains %s, which a step has added. %s", comma_list(gained, 3), TO_ADD_PARAMETERS)
        for name in beside:
            log.warning("Nothing trains the task's %s: move it into the model, give it a Learner, or freeze it.", name)
        self._has_named_untrained = bool(gained or beside)

    def _check_replicas(self, step: int) -> None:
        if world_size() == 1 or self._have_replicas_differed:
            return
        by_rank = all_gather_object({name: hash_of(weight) for name, weight in self._trained_weights().items()})
        if differing := [name for name in by_rank[0] if len({digests.get(name) for digests in by_rank}) > 1]:
            self._have_replicas_differed = True
            log.warning(
                "After step %d, the ranks' copies of %s differ, and `model.pt` has rank 0's. Only a Learner averages "
                "gradients: give one to each trained module, and change weights by hand only alike on all ranks.",
                *(step, comma_list(differing, 3)),
            )

    def _optimized(self) -> set[torch.Tensor]:
        task = self.task
        optimizers = [updater.optimizer for learner in task.parts(Learner).values() for updater in learner.updaters]
        optimizers += task.parts(torch.optim.Optimizer).values()
        return {weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}

    def _trained_weights(self) -> dict[str, torch.Tensor]:
        task = self.task
        trained = self._optimized()
        named = {name: value for name, value in vars(task).items() if isinstance(value, torch.Tensor)}
        for name, module in task.parts(nn.Module).items():
            named.update(module.named_parameters(name))
        return {name: weight for name, weight in named.items() if weight in trained and not isinstance(weight, DTensor)}

    def _check_cut(self, micros: list[MicroBatch]) -> None:
        train = self.data.train
        if all(micro.size == 1 for micro in micros):  # too few to be cut
            micros = list(filter(None, (batches.peek_samples(4) for batches in sets_of(self.data.val).values())))
        if world_size() > 1:
            try:
                sent = pickle.dumps(to_device(micros, "cpu"))
            except Exception:  # An object may refuse in any way.
                sent = pickle.dumps([])
            micros = pickle.loads(broadcast_object(sent))
        self.cut = find_how_loss_is_cut(self.task, [train.move(micro) for micro in micros], train)
        is_accumulated = any(len(stage.spans[0]) > 1 for stage in train.plan.stages)
        is_cut = is_accumulated or world_size() > 1 or self.data.val is not None
        if (self.cut is LossReduction.OTHER_WEIGHTS and is_cut) or (
            self.cut is LossReduction.NO_MEAN and is_accumulated
        ):
            log.warning("%s", self.cut)

    def _say_what_is_decided(self) -> None:
        task = self.task
        learners = task.parts(Learner).values()
        seeded = [*self.data.train.source.seeded_rng_names(), *(f"task{name}" for name, _ in generators_of(task).own)]
        if seeded:
            names = comma_list(dict.fromkeys(name.replace("task.model.", "model.", 1) for name in seeded), 4)
            log.info(
                "The run's seed and the step decide the draws of %s, so any seed of their own has no effect.", names
            )
        for line in dict.fromkeys(filter(None, (learner.rates.describe() for learner in learners))):
            log.info("%s", line)
        resting: list[str] = []
        for name, module in task.parts(nn.Module).items():
            if not any(module is learner.module for learner in learners):
                continue
            for inner, layer in module.named_modules(prefix=name):
                if not layer.training and not is_within(inner, resting):
                    resting.append(inner)
        if resting:
            log.info(
                "%s stays in eval mode, as it was built. Call its `train()` to change that.", comma_list(resting, 4)
            )
        if world_size() > 1 and type(task).train_step is not Task.train_step:
            log.info(
                "Random draws in `train_step`, before its first update, are alike on all ranks. For each rank's own, "
                'begin it with: batch.generators.reseed(batch.seed, "own", batch.step, rank())'
            )


def _check_same_data(name: str, dataset: Any, read: Callable[[], Any]) -> None:
    """Samples are read only if what the dataset holds differs, which it may for no more than a path or a handle."""
    if dataset is None or isinstance(dataset, IterableDataset):
        return
    if len(set(all_gather_object(hash_of([len(dataset), *_outline(dataset, 20_000).values()])))) == 1:
        return
    first, again = hash_of(read()), hash_of(read())  # A sample may carry something that differs anyway, as a timing.
    by_rank = all_gather_object((len(dataset), first if first == again else None))
    if any(samples is None for _, samples in by_rank):
        by_rank = [(length, None) for length, _ in by_rank]
    if differing := [rank for rank, found in enumerate(by_rank) if found != by_rank[0]]:
        log.warning(
            "%s differs between ranks 0 and %d, so samples are lost or cross between the splits. Every rank must "
            "build the whole of it alike: sort what comes from a set or a folder, and seed any split.",
            *(name, differing[0]),
        )


def _outline(dataset: Any, most: int, with_shared: bool = True) -> dict[str, Any]:
    """By name, the first of the numbers, texts and paths that it holds. Shared ones are in memory that forks share."""
    values: dict[str, Any] = {}
    for name, value, _ in islice(walk(dataset, ""), most):
        if isinstance(value, np.ndarray) and (with_shared or value.flags.owndata):
            values[name] = value.flat[:256]
        elif type(value) is torch.Tensor and value.layout == torch.strided and (with_shared or not value.is_shared()):
            values[name] = value[(slice(8),) * min(value.ndim, 2)]
        elif isinstance(value, int | float | str | bytes | range | np.generic | PurePath):
            values[name] = str(value)[:1000]
        elif with_shared and kind_of(type(value)) is OPAQUE and hasattr(type(value), "__len__"):  # as a table of pandas
            values[name] = repr(value)[:1000]
    return values
