"""How one optimizer updates one module: accumulation, precision, gradient sync, clipping and schedule."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scaffold.distributed import is_main, reduce_scalars, world_size
from scaffold.distributed.gradients import GradientReducer, tree_sum
from scaffold.distributed.parallel import full_tensor, local_part, shard_like
from scaffold.errors import Mistake
from scaffold.loading.batches import Batch
from scaffold.loading.loader import MicroBatch
from scaffold.torch_adapter import multiply_all
from scaffold.training.metrics import Mean, as_means
from scaffold.training.recipe import PRECISIONS, Recipe

log = logging.getLogger(__name__)
Forward = Callable[[Any], Mapping[str, Any]]
Gradients = list[Tensor | None]


class Learner:
    """A module and its optimizer. With a `name`, its metrics are `<name>_loss`, `<name>_lr` and so on."""

    def __init__(self, module: nn.Module, recipe: Recipe, name: str = "") -> None:
        recipe.prepare(module)
        self.module = module
        self.recipe = recipe
        self.prefix = f"{name}_" if name else ""
        self.optimizer = recipe.make_optimizer(module)
        if isinstance(self.optimizer, torch.optim.LBFGS) and recipe.clip_norm is not None:
            log.warning("clip_norm has no effect on LBFGS, whose line search needs the true gradients.")
        # Each parameter group's settings as the config gives them, before any schedule changes them.
        self.configured = [_settings_of(group) for group in self.optimizer.param_groups]
        self.scheduler = recipe.make_scheduler(self.optimizer)
        self.scaler = torch.amp.GradScaler(recipe.device.type) if recipe.precision == "fp16" else None
        self.lr: float = self.optimizer.param_groups[0]["lr"]  # of the latest update
        trainable = {key: parameter for key, parameter in module.named_parameters() if parameter.requires_grad}
        self.parameters = list(trainable.values())
        self.reducer = None
        if world_size() > 1 and not recipe.parallel.sharded:
            self.reducer = GradientReducer(trainable, recipe.exact, recipe.parallel.unused_parameters)

    def update(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """One optimizer step on the mean of `forward(micro_batch)["loss"]` over every process's samples."""
        batch.updates += 1
        means = self._compute_gradients(forward, batch)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self.recipe.clip_norm is not None:
            norm = full_tensor(nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm))
            if is_main():  # The norm counts once a step, not once a rank, and not at all if fp16 overflowed.
                means["grad_norm"] = Mean(norm.nan_to_num(0, 0), norm.isfinite())
        self._step_optimizer(forward, batch)
        return {self.prefix + name: mean for name, mean in means.items()} if self.prefix else means

    def autocast(self) -> AbstractContextManager[Any]:
        """The context in which a forward pass has the recipe's precision."""
        dtype = PRECISIONS[self.recipe.precision]
        return nullcontext() if dtype is None else torch.autocast(self.recipe.device.type, dtype)

    def observe(self, score: float) -> None:
        """Give the monitored metric to a schedule that depends on it."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        """Everything but the module's weights, which its owner saves."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "configured": self.configured,
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "lr": self.lr,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved state. A setting that the config has changed since the save keeps its new value."""
        saved = state["optimizer"]
        for group, old, new in zip(saved["param_groups"], state["configured"], self.configured, strict=True):
            group.update({key: value for key, value in new.items() if old.get(key) != value})
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for index, moments in saved["state"].items():
            moments.update({key: shard_like(value, parameters[index]) for key, value in moments.items()})
        self.optimizer.load_state_dict(saved)
        self.lr = state["lr"]
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])

    def _compute_gradients(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """Leave the gradient of the whole batch's mean loss in each `.grad`. Returns this rank's metrics."""
        means: dict[str, Mean] = {}
        self._take_gradients()
        if self.recipe.exact:
            self._accumulate_as_tree(forward, batch, means)
        else:
            for micro in batch.micros:
                loss = self._forward(forward, batch, micro, means)
                if self.reducer and micro is batch.micros[-1]:
                    self.reducer.start(means["loss"].count)
                self._backward(loss, batch.size)
        self._reduce_and_rescale(means["loss"].count, batch.size)
        return means

    def _accumulate_as_tree(self, forward: Forward, batch: Batch, means: dict[str, Mean]) -> None:
        """Add the micro-batches' gradients by halves, which rounds alike on any number of processes."""

        def gradients_of(micro: MicroBatch) -> Gradients:
            self._backward(self._forward(forward, batch, micro, means), batch.size)
            return self._take_gradients()

        gradients = tree_sum(batch.micros, gradients_of, _add_gradients)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        if self.reducer:
            self.reducer.start(means["loss"].count)

    def _forward(self, forward: Forward, batch: Batch, micro: MicroBatch, means: dict[str, Mean]) -> Tensor:
        """Run one micro-batch and add its metrics to `means`. Returns its summed loss."""
        batch.generators.reseed(batch.seed, "train", batch.step, batch.updates, micro.start, device=self.recipe.device)
        with self.autocast():
            values = as_means(forward(micro.data), micro.size)
        if "loss" not in values:
            raise Mistake(f"The task must return a 'loss', but returned {list(values)}.")
        for name, mean in values.items():
            means[name] = means[name] + mean if name in means else mean
        return values["loss"].total

    def _backward(self, loss: Tensor, batch_size: int) -> None:
        if self.scaler:
            loss = self.scaler.scale(loss)
        # The true count, of tokens say, is known only after the last micro-batch. The batch size stands in for it.
        loss.backward(torch.full_like(loss, 1 / batch_size))

    def _take_gradients(self) -> Gradients:
        """Return each parameter's gradient, and clear it."""
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return gradients

    def _reduce_and_rescale(self, count: Any, batch_size: int) -> None:
        """Turn this rank's gradients of `total / batch_size` into the gradients of `total / count` over all ranks."""
        if self.reducer:
            count, gradients = self.reducer.finish()
        elif world_size() == 1 and not isinstance(count, Tensor) and count == batch_size:
            return
        else:
            gradients = [local_part(parameter.grad) for parameter in self.parameters if parameter.grad is not None]
            # FSDP averages the gradients over the ranks instead of summing them, so the count is averaged too.
            count = torch.ones((), device=self.recipe.device) * count / world_size()
            if world_size() > 1:
                dist.all_reduce(count)
        if not count.is_cpu:  # Reading the count would make the loop wait for the GPU.
            multiply_all(gradients, torch.where(count > 0, torch.full_like(count, batch_size) / count, 0))
        elif (total := count.item()) != batch_size:
            multiply_all(gradients, batch_size / total if total else 0)

    def _step_optimizer(self, forward: Forward, batch: Batch) -> None:
        groups = self.optimizer.param_groups
        if self.scheduler is None:
            factor = self.recipe.schedule(step=batch.step, steps=self.recipe.steps)
            for group, configured in zip(groups, self.configured, strict=True):
                group["lr"] = configured["lr"] * factor
        self.lr = groups[0]["lr"]
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif isinstance(self.optimizer, torch.optim.LBFGS):  # Its line search asks for more gradients.
            self.optimizer.step(lambda: _mean_over_ranks(self._compute_gradients(forward, batch)["loss"]))
        else:
            self.optimizer.step()
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _add_gradients(left: Gradients, right: Gradients) -> Gradients:
    sums = []
    for first, second in zip(left, right, strict=True):
        if first is None or second is None:
            sums.append(second if first is None else first)
        else:
            sums.append(first.add_(second))
    return sums


def _mean_over_ranks(mean: Mean) -> float:
    sums = reduce_scalars({"total": mean.total, "count": mean.count}, "sum")
    return sums["total"] / sums["count"]
