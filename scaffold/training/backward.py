"""From a batch to the gradient of its mean loss: micro-batches, mixed precision, and the sum over the ranks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import all_gather_object, all_reduce_max
from scaffold.distributed.layout import local_part
from scaffold.distributed.replicated import GradientReducer, Gradients, subtrees_by_rank, tree_sum
from scaffold.distributed.sharded import ShardedUsage
from scaffold.errors import Mistake
from scaffold.loading.batches import Batch
from scaffold.loading.reading import MicroBatch
from scaffold.nested import to_device
from scaffold.torch_adapter import collectives_so_far, multiply_all
from scaffold.training.metrics import Mean, TokenMean, as_means
from scaffold.training.recipe import PRECISIONS, Recipe

Forward = Callable[[Any], Mapping[str, Any]]


def autocast(recipe: Recipe) -> AbstractContextManager[Any]:
    """The context in which a forward pass has the recipe's precision."""
    dtype = PRECISIONS[recipe.precision]
    return nullcontext() if dtype is None else torch.autocast(recipe.device.type, dtype)


class Backward:
    """Computes the gradients of a module's trainable parameters. It is made anew when those change."""

    def __init__(self, module: nn.Module, recipe: Recipe, scaler: Any) -> None:
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.parameters = list(trainable.values())
        self.recipe = recipe
        self.scaler = scaler
        self.is_alone = world_size() == 1
        self.reducer = None
        self.sharded_usage = None
        if world_size() > 1 and recipe.parallel.sharded:
            self.sharded_usage = ShardedUsage(module, trainable, recipe.parallel.unused_parameters)
        elif world_size() > 1 and trainable:
            self.reducer = GradientReducer(trainable, not recipe.exact, recipe.parallel.unused_parameters)
        # None until a forward pass has shown it. FSDP gathers parameters there, and a contrastive loss, embeddings.
        self.forward_has_collectives = None if self.reducer else self.sharded_usage is not None

    def compute(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """Leave the gradient of the whole batch's mean loss in each `.grad`. Returns this rank's metrics."""
        means: dict[str, Mean] = {}
        self._take_gradients()
        if self.recipe.exact:
            self._accumulate_as_tree(forward, batch, means)
        else:
            self._accumulate(forward, batch, means)
        self._rescale(_count_of(means), batch)
        return means

    def close(self) -> None:
        """Remove the hooks on the module."""
        for owner in (self.reducer, self.sharded_usage):
            for hook in owner.hooks if owner else ():
                hook.remove()

    def _accumulate(self, forward: Forward, batch: Batch, means: dict[str, Mean]) -> None:
        fillers = _fillers(batch, self.recipe.device) if self.forward_has_collectives else None
        for micro in batch.micros:
            loss = self._forward(forward, batch, micro, means)
            if fillers is None and self.forward_has_collectives:  # This pass has just shown it.
                fillers = _fillers(batch, self.recipe.device)
            if self.reducer and micro is batch.micros[-1]:
                # Buckets that left during backward could cross the collectives that other ranks make there.
                self.reducer.start(means["loss"].count, overlap=not self.forward_has_collectives)
            self._backward(loss, 1 / batch.size)
        for micro in fillers or ():
            self._backward(self._forward(forward, batch, micro, {}), 0)
        if self.reducer:
            self.reducer.finish(has_samples=bool(batch.micros))
        if self.sharded_usage:
            self.sharded_usage.finish(has_samples=bool(batch.micros))

    def _accumulate_as_tree(self, forward: Forward, batch: Batch, means: dict[str, Mean]) -> None:
        """Add the micro-batches' gradients by halves, which rounds alike on any number of processes."""
        micros = {micro.start: micro for micro in batch.micros}
        starts_by_rank = batch.starts or (tuple(micros),) * world_size()
        starts = [start for rank_starts in starts_by_rank for start in rank_starts]
        subtrees = subtrees_by_rank([len(rank_starts) for rank_starts in starts_by_rank])

        def gradients_of(leaves: range) -> Gradients | None:
            if len(leaves) > 1:
                return None
            if micro := micros.get(starts[leaves.start]):
                loss = self._forward(forward, batch, micro, means)
                if self.forward_has_collectives and len(set(all_gather_object(len(micros)))) > 1:
                    raise Mistake(
                        "The task's `forward` makes a collective, but the ranks have unequal numbers of "
                        "micro-batches; choose a batch.micro that evens them, or determinism=repeatable."
                    )
                self._backward(loss, 1 / batch.size)
            return self._take_gradients()

        sums = [tree_sum(subtree, gradients_of, _add_gradients) for subtree in subtrees[rank()]]
        if self.reducer:
            self.reducer.finish_as_tree(sums, subtrees, _count_of(means), has_samples=bool(micros))
            return
        for parameter, gradient in zip(self.parameters, sums[0], strict=True):
            parameter.grad = gradient

    def _forward(self, forward: Forward, batch: Batch, micro: MicroBatch, means: dict[str, Mean]) -> Tensor:
        """Run one micro-batch and add its metrics to `means`. Returns its summed loss."""
        batch.generators.reseed(batch.seed, "train", batch.step, batch.updates, micro.start, device=self.recipe.device)
        collectives_before = collectives_so_far() if self.forward_has_collectives is None else 0
        with autocast(self.recipe):
            returned = forward(micro.data)
            values = as_means(returned, micro.size)
        if self.forward_has_collectives is None:
            self.forward_has_collectives = collectives_so_far() > collectives_before
        if "loss" not in values:
            raise Mistake(f"The task must return a 'loss', but returned {list(values)}.")
        loss = values["loss"].total
        if isinstance(returned["loss"], Mean):
            values["loss"] = TokenMean(loss, values["loss"].count)
        for name, mean in values.items():
            if self.recipe.exact and isinstance(mean.total, Tensor) and not mean.total.is_mps:
                # A few float32 values add up without rounding in float64, so in any order and on any ranks.
                mean = type(mean)(mean.total.detach().double(), mean.count)
            means[name] = means[name] + mean if name in means else mean
        return loss

    def _backward(self, loss: Tensor, weight: float) -> None:
        if self.scaler:
            loss = self.scaler.scale(loss)
        # The true count, of tokens say, is known only after the last micro-batch. The batch size stands in for it.
        loss.backward(torch.full_like(loss, weight))

    def _take_gradients(self) -> Gradients:
        """Return each parameter's gradient, and clear it."""
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return gradients

    def _rescale(self, count: Any, batch: Batch) -> None:
        """Turn the gradients of `total / batch.size` into those of `total / count`, with the count of all ranks."""
        if self.reducer:
            count = self.reducer.summed_count
            gradients = self.reducer.flat_gradients
        elif self.is_alone and not isinstance(count, Tensor) and count == batch.size:
            return
        else:
            gradients = [local_part(parameter.grad) for parameter in self.parameters if parameter.grad is not None]
            # FSDP averages the gradients over the ranks instead of summing them, so the count is averaged too.
            count = torch.ones((), device=self.recipe.device) * count / world_size()
            if world_size() > 1:
                dist.all_reduce(count)
        if not gradients or (not batch.micros and count.item() == 0):  # No rank has had a sample.
            self._take_gradients()
        elif not count.is_cpu:  # Reading the count would make the loop wait for the GPU.
            multiply_all(gradients, torch.where(count > 0, torch.full_like(count, batch.size) / count, 0))
        elif (total := count.item()) != batch.size:
            multiply_all(gradients, batch.size / total if total else 0)


def _count_of(means: dict[str, Mean]) -> Any:
    return means["loss"].count if means else 0


def _fillers(batch: Batch, device: torch.device) -> list[MicroBatch]:
    """Collectives need as many forward passes on each rank. One with fewer makes up with passes of no weight."""
    most, any_rank_has_none = all_reduce_max(len(batch.micros), not batch.micros)
    spare = batch.micros[:1]
    if any_rank_has_none:
        by_rank = all_gather_object(to_device(spare, "cpu"))
        spare = spare or to_device(max(by_rank, key=len), device)
    return spare * (most - len(batch.micros))


def _add_gradients(left: Gradients, right: Gradients) -> Gradients:
    sums = []
    for first, second in zip(left, right, strict=True):
        if first is None or second is None:
            sums.append(second if first is None else first)
        else:
            sums.append(first.add_(second))
    return sums
