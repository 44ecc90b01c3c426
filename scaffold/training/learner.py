"""How one optimizer updates one module: accumulation, precision, gradient sync, clipping and schedule."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.distributed import is_main, reduce_scalars, world_size
from scaffold.distributed.gradients import GradientSum, tree_sum
from scaffold.distributed.parallel import local, shard_like, whole
from scaffold.errors import Mistake
from scaffold.seeding import reseed
from scaffold.training import stepping
from scaffold.training.batches import Batch
from scaffold.training.loading import Micro
from scaffold.training.metrics import Mean, as_means
from scaffold.training.recipe import PRECISIONS, Recipe

Forward = Callable[[Any], Mapping[str, Any]]
Gradients = list[Tensor | None]


class Learner:
    """A module and its optimizer. With a `name`, its metrics are `<name>_loss`, `<name>_lr` and so on."""

    def __init__(self, module: nn.Module, recipe: Recipe, name: str = "") -> None:
        recipe.prepare(module)
        self.module, self.recipe, self.prefix = module, recipe, name and f"{name}_"
        self.optimizer = recipe.make_optimizer(module)
        self.configured = [_settings(group) for group in self.optimizer.param_groups]
        self.scheduler = recipe.make_scheduler(self.optimizer)
        self.scaler = torch.amp.GradScaler(recipe.device.type) if recipe.precision == "fp16" else None
        trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.parameters = list(trained.values())
        self.lr: float = self.optimizer.param_groups[0]["lr"]  # of the latest update
        self.sum = None
        if world_size() > 1 and not recipe.parallel.sharded:
            self.sum = GradientSum(trained, recipe.exact, recipe.parallel.unused_parameters)

    def update(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """One optimizer step on the mean of `forward(micro_batch)["loss"]` over every process's samples."""
        batch.updates += 1
        means = self._gradients(forward, batch)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self.recipe.clip_norm is not None:
            norm = whole(nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm))
            if is_main():  # It counts once a step, however many ranks have it, and not if fp16 overflowed.
                means["grad_norm"] = Mean(norm.nan_to_num(0, 0), norm.isfinite())
        self._step(forward, batch)
        return {self.prefix + name: mean for name, mean in means.items()} if self.prefix else means

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = PRECISIONS[self.recipe.precision]
        return nullcontext() if dtype is None else torch.autocast(self.recipe.device.type, dtype)

    def observe(self, score: float) -> None:
        """Tell the schedule the monitored metric, if it is one that listens."""
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(score)

    def _gradients(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """Leave the gradient of the whole batch's mean loss in each `.grad`."""
        means: dict[str, Mean] = {}

        def backward(micro: Micro) -> None:
            reseed(batch.seed, "train", batch.step, batch.updates, micro.start, device=self.recipe.device)
            with self.autocast():
                values = as_means(forward(micro.data), micro.size)
            if "loss" not in values:
                raise Mistake(f"The task must return a 'loss', but returned {list(values)}.")
            for name, mean in values.items():
                means[name] = means[name] + mean if name in means else mean
            if self.sum and not self.recipe.exact and micro is batch.micros[-1]:
                self.sum.start(means["loss"].count)
            total = self.scaler.scale(values["loss"].total) if self.scaler else values["loss"].total
            # The count to divide by is known only after the last micro-batch. Until then, the size stands in.
            total.backward(torch.full_like(total, 1 / batch.size))

        def gradients_of(micro: Micro) -> Gradients:
            backward(micro)
            return self._take_gradients()

        self._take_gradients()
        if self.recipe.exact:
            for parameter, total in zip(self.parameters, tree_sum(batch.micros, gradients_of, _add), strict=True):
                parameter.grad = total
            if self.sum:
                self.sum.start(means["loss"].count)
        else:
            for micro in batch.micros:
                backward(micro)
        self._divide(means["loss"].count, batch.size)
        return means

    def _take_gradients(self) -> Gradients:
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return gradients

    def _divide(self, count: Any, size: int) -> None:
        """Turn this rank's gradients of `total / size` into the gradients of `total / count` over all ranks."""
        if self.sum:
            count, gradients = self.sum.finish()
        elif isinstance(count, Tensor) or count != size or world_size() > 1:
            gradients = [local(each.grad) for each in self.parameters if each.grad is not None]
            count = torch.ones((), device=self.recipe.device) * count / world_size()
            if world_size() > 1:  # FSDP has already averaged the gradients, so the count is averaged too.
                dist.all_reduce(count)
        else:
            return
        if not count.is_cpu:
            torch._foreach_mul_(gradients, torch.where(count > 0, torch.full_like(count, size) / count, 0))
        elif (total := count.item()) != size:  # On the CPU, looking costs no wait.
            torch._foreach_mul_(gradients, size / total if total else 0)

    def _step(self, forward: Forward, batch: Batch) -> None:
        groups = self.optimizer.param_groups
        if self.scheduler is None:
            factor = self.recipe.schedule(step=batch.step, steps=self.recipe.steps)
            for group, configured in zip(groups, self.configured, strict=True):
                group["lr"] = configured["lr"] * factor
        self.lr = groups[0]["lr"]
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif isinstance(self.optimizer, torch.optim.LBFGS):  # the one optimizer that asks for more gradients
            self.optimizer.step(lambda: _over_ranks(self._gradients(forward, batch)["loss"]))
        else:
            stepping.step(self.optimizer)
        if self.scheduler and not isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the module's weights, which its owner saves."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "configured": self.configured,
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "scaler": self.scaler and self.scaler.state_dict(),
            "lr": self.lr,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["optimizer"]
        for group, then, now in zip(saved["param_groups"], state["configured"], self.configured, strict=True):
            group.update({key: value for key, value in now.items() if then.get(key) != value})  # changes win
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for index, values in saved["state"].items():
            values.update({key: shard_like(value, parameters[index]) for key, value in values.items()})
        self.optimizer.load_state_dict(saved)
        self.lr = state["lr"]
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _add(left: Gradients, right: Gradients) -> Gradients:
    return [a if b is None else b if a is None else a.add_(b) for a, b in zip(left, right, strict=True)]


def _over_ranks(mean: Mean) -> float:
    sums = reduce_scalars({"total": mean.total, "count": mean.count}, "sum")
    return sums["total"] / sums["count"]
