"""Runs an update's forward and backward passes, and sums their gradients in the same order on every launch.

A *strategy* does that for one module: `Alone` on a single process, `Replicated` with a copy of the module on each rank,
and `Sharded`, in `sharded.py`, under FSDP. With `determinism=exact`, the order is that of `summation_tree.py`, which is
also the same on any number of processes.

torch's DistributedDataParallel wrapper is not used. It rebuilds its buckets after the first step of each launch, which
reorders the sum on a resume. It also needs exactly one forward pass for each backward pass, which a GAN does not have.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from scaffold.base.imports import patched
from scaffold.base.markers import Handle
from scaffold.base.torch_adapter import call_after_backward, collectives_so_far, multiply_all
from scaffold.distributed.buckets import GradientReducer, Gradients, broadcast_tensors
from scaffold.distributed.collectives import all_gather_object, all_reduce_max, local_part, rank, world_size
from scaffold.distributed.summation_tree import subtrees_by_rank, tree_sum
from scaffold.errors import Mistake
from scaffold.nested.tree import to_device


class Passes(Protocol):
    """The forward and backward passes of one update. A strategy decides the order in which they run."""

    micros: list[Any]  # this rank's micro-batches, without those whose samples were all None
    starts: tuple[tuple[int, ...], ...]  # for each rank, the `start` of each of its micro-batches, even empty ones
    size: int  # Each summed loss is divided by this, because the true count is known only after the last micro-batch.
    last_count: Any  # the number of samples or tokens in the latest loss

    @property
    def count(self) -> Any:
        """Return the number of samples or tokens in this rank's losses so far."""

    def forward(self, micro: Any, counts: bool = True) -> Tensor:
        """Return the loss of a micro-batch. With `counts=False`, the pass adds nothing to the metrics or the count."""

    def backward(self, loss: Tensor, counts: bool = True) -> None:
        """Backpropagate a loss. With `counts=False`, the gradients are zero."""


class Alone(Handle):
    """The strategy of a single process, and the base class of the others. Every rank must make the same calls."""

    def __init__(self, module: nn.Module, device: torch.device, exact: bool, allow_unused: bool) -> None:
        self.module = module
        self.device = device
        self.exact = exact
        self.allow_unused = allow_unused
        self.hooks: list[RemovableHandle] = []
        self.follow_freezing()

    def follow_freezing(self) -> None:
        """Find the trainable parameters. Call it again whenever a parameter's `requires_grad` has changed."""
        for hook in self.hooks:
            hook.remove()
        self.trainable: dict[str, nn.Parameter] = {}
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                self.trainable[name] = parameter
        self.parameters = list(self.trainable.values())

    def compute_gradients(self, passes: Passes) -> None:
        """Run the passes, and leave in each `.grad` the gradient of the mean loss over all ranks."""
        self._take_gradients()  # This takes the place of `zero_grad`.
        count: Any
        if self.exact:
            [[*gradients, count]] = self._sum_subtrees(passes, passes.forward, _subtrees_of(passes)[rank()])
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
        else:
            for micro in passes.micros:
                passes.backward(passes.forward(micro))
            count = passes.count
        if isinstance(count, Tensor) or count != passes.size:
            count_on_device = torch.ones((), device=self.device) * count
            self._rescale(self._local_gradients(), count_on_device, passes)

    def average_after_backward(self, when: Callable[[], bool] | None) -> None:
        """Average the gradients over the ranks after each backward pass in which `when()` is true, as DDP does.

        This is for backward passes that the user runs. Pass None to turn it off.
        """

    def average_unless_done(self) -> None:
        """Average the gradients of the user's own backward passes, if needed. Call it before the optimizer's step."""

    def sync_buffers(self) -> None:
        """Copy rank 0's buffers to all ranks, since each rank updates ones like BatchNorm's statistics differently."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context in which each rank may call the module's methods any number of times, without gradients."""
        return nullcontext()

    def end_evaluation_pass(self) -> None:
        """Let the other ranks finish their calls. Within `evaluating`, call it after each call of the task's code."""

    def _sum_subtrees(self, passes: Passes, forward: Callable[[Any], Tensor], subtrees: list[range]) -> list[Gradients]:
        """Run this rank's passes, and return the sum of the gradients in each of its `subtrees`.

        Each list ends with the sum of the counts. That too needs a fixed order, since class weights are fractions.
        """
        micro_by_start = {micro.start: micro for micro in passes.micros}
        starts = list(chain.from_iterable(passes.starts))

        def gradients_if_leaf(subtree: range) -> Gradients | None:
            if len(subtree) > 1:
                return None
            micro = micro_by_start.get(starts[subtree.start])
            count = torch.zeros((), device=self.device)
            if micro is not None:  # It is missing if all its samples were None.
                passes.backward(forward(micro))
                count += passes.last_count
            return [*self._take_gradients(), count]

        return [tree_sum(subtree, gradients_if_leaf, _add_gradients) for subtree in subtrees]

    def _take_gradients(self) -> Gradients:
        """Return each parameter's gradient, and set its `.grad` to None."""
        gradients = []
        for parameter in self.parameters:
            gradients.append(parameter.grad)
            parameter.grad = None
        return gradients

    def _local_gradients(self) -> list[Tensor]:
        """Return this rank's part of each gradient that exists."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is not None:
                gradients.append(local_part(parameter.grad))
        return gradients

    def _rescale(self, gradients: list[Tensor], count: Tensor, passes: Passes) -> None:
        """Turn the gradients of `total / passes.size` into those of `total / count`."""
        no_rank_has_samples = not passes.micros and count.item() == 0
        if not gradients or no_rank_has_samples:
            self._take_gradients()
            return
        if not count.is_cpu:  # The factor is computed on the device, because reading the count would wait for the GPU.
            factor = torch.full_like(count, passes.size) / count
            multiply_all(gradients, torch.where(count > 0, factor, 0))
            return
        total_count = count.item()
        if total_count == 0:
            multiply_all(gradients, 0)
        elif total_count != passes.size:
            multiply_all(gradients, passes.size / total_count)


class Replicated(Alone):
    """The strategy in which each rank has a copy of the module, and gradients are summed once per update."""

    _backward_hooks: Sequence[RemovableHandle] = ()
    _is_average_queued = False

    def follow_freezing(self) -> None:
        super().follow_freezing()
        check_no_sparse_gradients(self.module)
        # Whether the task's `forward` communicates, as a contrastive loss does. It is None until the first pass.
        self.forward_has_collectives: bool | None = None
        if self.trainable:
            self.reducer = GradientReducer(self.trainable, overlap=not self.exact, allow_unused=self.allow_unused)
            self.hooks = self.reducer.hooks

    def compute_gradients(self, passes: Passes) -> None:
        if not self.trainable:
            super().compute_gradients(passes)
            return
        self._take_gradients()
        has_samples = bool(passes.micros)
        if self.exact:
            subtrees = _subtrees_of(passes)
            sums = self._sum_subtrees(passes, partial(self._forward, passes), subtrees[rank()])
            self.reducer.finish_as_tree(sums, subtrees, has_samples)
        else:
            self._accumulate(passes)
            self.reducer.finish(has_samples)
        self._rescale(self.reducer.flat_gradients, self.reducer.summed_count, passes)

    def average_after_backward(self, when: Callable[[], bool] | None) -> None:
        for handle in self._backward_hooks:
            handle.remove()
        self._backward_hooks = ()
        # Under `exact`, the ranks may have unequal numbers of micro-batches, and therefore of backward passes.
        if when is None or self.exact:
            return
        hook = partial(self._queue_average, when)
        self._backward_hooks = [parameter.register_post_accumulate_grad_hook(hook) for parameter in self.parameters]

    def average_unless_done(self) -> None:
        if not self._backward_hooks:
            self._average()

    def sync_buffers(self) -> None:
        if self._has_buffers_to_sync:
            broadcast_tensors(self.module.buffers())

    @cached_property
    def _has_buffers_to_sync(self) -> bool:
        buffers = list(self.module.buffers())
        return world_size() > 1 and len(buffers) > 0

    def _queue_average(self, when: Callable[[], bool], _parameter: Tensor) -> None:
        if when() and not self._is_average_queued:
            self._is_average_queued = True
            call_after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        self._is_average_queued = False
        with patched(self.reducer, "allow_unused", True):  # The user's pass may involve only a part of the module.
            self.reducer.finish(has_samples=True)
        multiply_all(self.reducer.flat_gradients, 1 / world_size())

    def _accumulate(self, passes: Passes) -> None:
        """Run the passes one after another, and start the all-reduce during the last backward pass."""
        fillers = None
        if self.forward_has_collectives:
            fillers = filler_micros(passes, self.device)
        for micro in passes.micros:
            loss = self._forward(passes, micro)
            if fillers is None and self.forward_has_collectives:  # This pass was the first to show it.
                fillers = filler_micros(passes, self.device)
            if micro is passes.micros[-1]:
                # A bucket sent during backward could interleave with the collectives that other ranks make there.
                self.reducer.start(passes.count, overlap=not self.forward_has_collectives)
            passes.backward(loss)
        if fillers:
            run_fillers(passes, fillers)

    def _forward(self, passes: Passes, micro: Any) -> Tensor:
        """Run a forward pass. The first one also finds out whether the task's `forward` makes collectives."""
        if self.forward_has_collectives is None:
            collectives_before = collectives_so_far()
            loss = passes.forward(micro)
            self.forward_has_collectives = collectives_so_far() > collectives_before
        else:
            loss = passes.forward(micro)
        if self.exact and self.forward_has_collectives:
            _check_equal_numbers_of_micros(passes)
        return loss


def filler_micros(passes: Passes, device: torch.device) -> list[Any]:
    """Return the micro-batches that this rank must add to run as many passes as every other rank.

    Collectives within a pass need that. Every rank must call this function, and give the result to `run_fillers`.
    """
    most_micros, any_rank_has_none = all_reduce_max(len(passes.micros), not passes.micros)
    filler = passes.micros[:1]
    if any_rank_has_none:  # Such a rank borrows a micro-batch from another.
        filler_by_rank = all_gather_object(to_device(filler, "cpu"))
        if not filler:
            filler = to_device(max(filler_by_rank, key=len), device)
    return filler * (most_micros - len(passes.micros))


def run_fillers(passes: Passes, fillers: list[Any]) -> None:
    """Run passes that take part in the other ranks' collectives, but add nothing to the gradients or the metrics."""
    for micro in fillers:
        loss = passes.forward(micro, counts=False)
        passes.backward(loss, counts=False)


def check_no_sparse_gradients(module: nn.Module) -> None:
    """Raise if the module trains an embedding with sparse gradients."""
    for name, layer in module.named_modules():
        is_embedding = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and layer.sparse and layer.weight.requires_grad:
            raise Mistake(f"{name}.weight has sparse gradients, which several processes cannot sum; use sparse=False.")


def _check_equal_numbers_of_micros(passes: Passes) -> None:
    micros_by_rank = all_gather_object(len(passes.micros))
    if len(set(micros_by_rank)) > 1:
        raise Mistake(
            "The task's `forward` makes a collective, but the ranks have unequal numbers of micro-batches; "
            "choose a batch.micro that makes them equal, or set determinism=repeatable."
        )


def _subtrees_of(passes: Passes) -> list[list[range]]:
    """Return each rank's subtrees of the summation tree for this update."""
    return subtrees_by_rank(list(map(len, passes.starts)))


def _add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Return the sum for each parameter, which may overwrite the tensors of `left`."""
    sums = []
    for first, second in zip(left, right, strict=True):
        if first is None:
            sums.append(second)
        elif second is None:
            sums.append(first)
        else:
            sums.append(first.add_(second))
    return sums
