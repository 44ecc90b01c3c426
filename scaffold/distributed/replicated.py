"""Gradient sums over micro-batches and ranks, in an order that is the same on every launch.

torch's DistributedDataParallel wrapper is not used. It rebuilds its buckets after the first step of each launch, which
reorders the sum on resume, and it must see one forward for each backward, which a GAN breaks.

Under `determinism=exact` the order is also the same on any number of processes. The gradients of a step's micro-batches
are added by halves, as one binary tree that does not depend on the ranks. Each rank has a run of neighbouring
micro-batches, and adds up the largest subtrees that lie within it. The ranks then finish the tree together, each for
one slice of the parameters.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from scaffold.base.imports import patched
from scaffold.base.markers import Handle
from scaffold.base.torch_adapter import call_after_backward, collectives_so_far, copy_all, multiply_all
from scaffold.distributed.collectives import all_gather_object, all_reduce_max, local_part, rank, world_size
from scaffold.errors import Mistake
from scaffold.nested.tree import to_device

Gradients = list[Tensor | None]  # one for each parameter
# Each bucket is twice the size of the one before, up to the largest, so that small models overlap too.
FIRST_BUCKET_BYTES = 2**20
LARGEST_BUCKET_BYTES = 2**25
LARGEST_SENT_WHOLE = 2**18  # bytes that a rank may send in excess, to spare a collective
ALIGNMENT = 64  # elements. Kernels may add in another order on memory that is aligned differently.
T = TypeVar("T")


class Passes(Protocol):
    """The forward and backward passes of one update, which a strategy puts in order."""

    micros: list[Any]  # this rank's micro-batches
    starts: tuple[tuple[int, ...], ...]  # for each rank, the `start` of each micro-batch that it was dealt
    size: int  # each loss is weighed by 1 / size, since its true count is known only after the last micro-batch

    @property
    def count(self) -> Any:
        """Of the samples or tokens in this rank's losses so far."""

    def forward(self, micro: Any, counts: bool = True) -> Tensor: ...

    def backward(self, loss: Tensor, counts: bool = True) -> None: ...


class Alone(Handle):
    """The strategy of a single process, and the interface of the others. Every rank makes the same calls."""

    def __init__(self, module: nn.Module, device: torch.device, exact: bool, allow_unused: bool) -> None:
        self.module = module
        self.device = device
        self.exact = exact
        self.allow_unused = allow_unused
        self.hooks: list[RemovableHandle] = []
        self.follow_freezing()

    def follow_freezing(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.trainable = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        self.parameters = list(self.trainable.values())

    def compute_gradients(self, passes: Passes) -> None:
        """Leave in each `.grad` the gradient of the mean loss over all ranks."""
        self._take_gradients()
        if self.exact:
            sums, _ = self._sum_subtrees(passes, passes.forward)
            for parameter, gradient in zip(self.parameters, sums[0], strict=True):
                parameter.grad = gradient
        else:
            for micro in passes.micros:
                passes.backward(passes.forward(micro))
        count = passes.count
        if isinstance(count, Tensor) or count != passes.size:
            self._rescale(self._local_gradients(), torch.ones((), device=self.device) * count, passes)

    def average_after_backward(self, when: Callable[[], bool] | None) -> None:
        """Have such backward passes end with the gradients averaged over the ranks, as under torch's DDP; or none."""

    def average_unless_done(self) -> None:
        """Call it before an optimizer step on the gradients of the user's own backward passes."""

    def sync_buffers(self) -> None:
        """Give all ranks rank 0's buffers, such as BatchNorm's statistics, which each updates differently."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Within it, each rank may call any method of the module without gradients, as often as it likes."""
        return nullcontext()

    def end_evaluation_pass(self) -> None:
        """Call it there after each call of the task's code."""

    def _sum_subtrees(
        self, passes: Passes, forward: Callable[[Any], Tensor]
    ) -> tuple[list[Gradients], list[list[range]]]:
        """This rank's sum for each of its subtrees, and every rank's subtrees."""
        micros = {micro.start: micro for micro in passes.micros}
        starts_by_rank = passes.starts or (tuple(micros),) * world_size()
        starts = [start for rank_starts in starts_by_rank for start in rank_starts]
        subtrees = subtrees_by_rank([len(rank_starts) for rank_starts in starts_by_rank])

        def gradients_of(leaves: range) -> Gradients | None:
            if len(leaves) > 1:
                return None
            if micro := micros.get(starts[leaves.start]):
                passes.backward(forward(micro))
            return self._take_gradients()

        return [tree_sum(subtree, gradients_of, _add_gradients) for subtree in subtrees[rank()]], subtrees

    def _take_gradients(self) -> Gradients:
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return gradients

    def _local_gradients(self) -> list[Tensor]:
        return [local_part(parameter.grad) for parameter in self.parameters if parameter.grad is not None]

    def _rescale(self, gradients: list[Tensor], count: Tensor, passes: Passes) -> None:
        """Turn the gradients of `total / size` into those of `total / count`."""
        if not gradients or (not passes.micros and count.item() == 0):  # No rank has had a sample.
            self._take_gradients()
        elif not count.is_cpu:  # Reading the count would make the loop wait for the GPU.
            multiply_all(gradients, torch.where(count > 0, torch.full_like(count, passes.size) / count, 0))
        elif (total := count.item()) != passes.size:
            multiply_all(gradients, passes.size / total if total else 0)


class Replicated(Alone):
    """Each rank has a copy of the module, and the gradients are summed once a step."""

    _backward_hooks: Sequence[RemovableHandle] = ()
    _is_average_queued = False

    def follow_freezing(self) -> None:
        super().follow_freezing()
        refuse_sparse_gradients(self.module)
        self.forward_has_collectives: bool | None = None  # until a pass has shown it, as a contrastive loss does
        if self.trainable:
            self.reducer = GradientReducer(self.trainable, not self.exact, self.allow_unused)
            self.hooks = self.reducer.hooks

    def compute_gradients(self, passes: Passes) -> None:
        if not self.trainable:
            super().compute_gradients(passes)
            return
        self._take_gradients()
        if self.exact:
            sums, subtrees = self._sum_subtrees(passes, partial(self._forward, passes))
            self.reducer.finish_as_tree(sums, subtrees, passes.count, has_samples=bool(passes.micros))
        else:
            self._accumulate(passes)
            self.reducer.finish(has_samples=bool(passes.micros))
        self._rescale(self.reducer.flat_gradients, self.reducer.summed_count, passes)

    def average_after_backward(self, when: Callable[[], bool] | None) -> None:
        for hook in self._backward_hooks:
            hook.remove()
        # Under `exact` the ranks may have unequal numbers of micro-batches, and so of backward passes.
        watched = self.parameters if when and not self.exact else []
        queue = partial(self._queue_average, when)
        self._backward_hooks = [each.register_post_accumulate_grad_hook(queue) for each in watched]

    def average_unless_done(self) -> None:
        if not self._backward_hooks:
            self._average()

    def _queue_average(self, when: Any, _parameter: Tensor) -> None:
        if when() and not self._is_average_queued:
            self._is_average_queued = True
            call_after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        self._is_average_queued = False
        with patched(self.reducer, "allow_unused", True):  # A pass of the user's may be for a part of the module.
            self.reducer.finish(has_samples=True)
        multiply_all(self.reducer.flat_gradients, 1 / world_size())

    def sync_buffers(self) -> None:
        if self._has_buffers_to_sync:
            broadcast_tensors(self.module.buffers())

    @cached_property
    def _has_buffers_to_sync(self) -> bool:
        return world_size() > 1 and bool(list(self.module.buffers()))

    def _accumulate(self, passes: Passes) -> None:
        fillers = filler_passes(passes, self.device) if self.forward_has_collectives else None
        for micro in passes.micros:
            loss = self._forward(passes, micro)
            if fillers is None and self.forward_has_collectives:  # This pass has just shown it.
                fillers = filler_passes(passes, self.device)
            if micro is passes.micros[-1]:
                # Buckets that left during backward could cross the collectives that other ranks make there.
                self.reducer.start(passes.count, overlap=not self.forward_has_collectives)
            passes.backward(loss)
        for micro in fillers or ():
            passes.backward(passes.forward(micro, counts=False), counts=False)

    def _forward(self, passes: Passes, micro: Any) -> Tensor:
        collectives_before = collectives_so_far() if self.forward_has_collectives is None else None
        loss = passes.forward(micro)
        if collectives_before is not None:
            self.forward_has_collectives = collectives_so_far() > collectives_before
        if self.exact and self.forward_has_collectives and len(set(all_gather_object(len(passes.micros)))) > 1:
            raise Mistake(
                "The task's `forward` makes a collective, but the ranks have unequal numbers of micro-batches; "
                "choose a batch.micro that evens them, or determinism=repeatable."
            )
        return loss


def filler_passes(passes: Passes, device: torch.device) -> list[Any]:
    """Collectives need as many forward passes on each rank. One with fewer makes up with passes of no weight."""
    most, any_rank_has_none = all_reduce_max(len(passes.micros), not passes.micros)
    spare = passes.micros[:1]
    if any_rank_has_none:
        by_rank = all_gather_object(to_device(spare, "cpu"))
        spare = spare or to_device(max(by_rank, key=len), device)
    return spare * (most - len(passes.micros))


def refuse_sparse_gradients(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise Mistake(f"{name}.weight has sparse gradients, which several processes cannot sum; use sparse=False.")


def no_gradient(name: str) -> Mistake:
    return Mistake(f"{name} got no gradient; freeze it, or set distributed.unused_parameters=true.")


class Bucket:
    """One flat tensor to send, with a slot (a view) for each of several tensors of one dtype."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        length = sum(_round_up(tensor.numel(), ALIGNMENT) for tensor in tensors)
        self.flat = tensors[0].new_zeros(_round_up(length, world_size()))
        self.slots = []
        offset = 0
        for tensor in tensors:
            gradient_strides = torch.empty_like(tensor, device="meta").stride()
            self.slots.append(self.flat.as_strided(tensor.shape, gradient_strides, offset))
            offset += _round_up(tensor.numel(), ALIGNMENT)


def make_buckets(tensors: Iterable[Tensor], overlap: bool) -> Iterator[Bucket]:
    """Group tensors by dtype and size, in the order in which the groups fill.

    Each bucket costs a wait for the other ranks, so small ones pay only if they can `overlap` with backward.
    """
    filling: dict[torch.dtype, list[Tensor]] = {}
    sizes: Counter[torch.dtype] = Counter()
    limit = FIRST_BUCKET_BYTES if overlap else LARGEST_BUCKET_BYTES
    for tensor in tensors:
        filling.setdefault(tensor.dtype, []).append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
        if sizes[tensor.dtype] >= limit:
            yield Bucket(filling.pop(tensor.dtype))
            sizes[tensor.dtype] = 0
            limit = min(2 * limit, LARGEST_BUCKET_BYTES)
    yield from map(Bucket, filling.values())


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite the dense tensors with rank 0's. Every rank must call it."""
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
    for bucket in make_buckets(dense, overlap=False):
        copy_all(bucket.slots, bucket.tensors)
        dist.broadcast(bucket.flat, 0)
        copy_all(bucket.tensors, bucket.slots)


class GradientReducer(Handle):
    """Sums gradients, and the count that they are to be divided by, over the ranks.

    With `overlap`, a bucket is sent as soon as backward has filled it and those before it.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], overlap: bool, allow_unused: bool) -> None:
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self.allow_unused = allow_unused
        # The count travels in the first bucket, so that it needs no collective of its own.
        self.count = torch.zeros((), device=next(iter(self.names)).device)
        self.buckets = list(make_buckets([self.count, *reversed(self.names)], overlap))
        self.slots: dict[Tensor, Tensor] = {}
        for bucket in self.buckets:
            self.slots.update(zip(bucket.tensors, bucket.slots, strict=True))
        self.summed_count = self.slots[self.count]
        self.flat_gradients = [bucket.flat for bucket in self.buckets]
        self.awaited: list[set[Tensor]] = []  # for each bucket, the parameters whose gradients are still to come
        self.sent: list[Any] = []  # the pending collective of each bucket that has been sent
        self.unused: set[Tensor] = set()
        self.hooks: list[RemovableHandle] = []
        # The last bucket needs no hooks: it fills as backward ends, so it has nothing to overlap with.
        for index, bucket in enumerate(self.buckets[:-1] if overlap else []):
            for parameter in set(bucket.tensors) - {self.count}:
                self.hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)))

    def start(self, count: Tensor | float, overlap: bool) -> None:
        """Call before a step's last backward, with this rank's count."""
        self.count.fill_(count)
        self.awaited = [set(bucket.tensors) - {self.count} for bucket in self.buckets[:-1] if overlap]

    def finish(self, has_samples: bool) -> None:
        if not has_samples:
            self.count.zero_()
        self._check_unused([parameter for parameter in self.names if parameter.grad is None], has_samples)
        while len(self.sent) < len(self.buckets):
            self._send_next_bucket()
        for collective in self.sent:
            collective.wait()
        self.awaited = []
        self.sent = []
        self._drop_gradients_that_no_rank_has()

    def finish_as_tree(
        self, sums: list[Gradients], subtrees: list[list[range]], count: Tensor | float, has_samples: bool
    ) -> None:
        """As `finish`, but in the order of the tree, from this rank's sum for each of its subtrees."""
        by_parameter = [dict(zip(self.names, gradients, strict=True)) for gradients in sums]
        unused = [parameter for parameter in self.names if all(part[parameter] is None for part in by_parameter)]
        self._check_unused(unused, has_samples)
        by_parameter[0][self.count] = self.count.fill_(count)
        for bucket in self.buckets:
            flats = []
            for gradients in by_parameter:
                copy_all(bucket.slots, [_or_zeros(gradients.pop(tensor, None), tensor) for tensor in bucket.tensors])
                flats.append(bucket.flat if len(sums) == 1 else bucket.flat.clone())
            _finish_tree(flats, subtrees, bucket.flat)
        for parameter in self.names:
            parameter.grad = self.slots[parameter]
        self._drop_gradients_that_no_rank_has()

    def _on_gradient(self, bucket_index: int, parameter: Tensor) -> None:
        if not self.awaited:  # This is not the step's last backward.
            return
        self.awaited[bucket_index].remove(parameter)
        while len(self.sent) < len(self.awaited) and not self.awaited[len(self.sent)]:
            self._send_next_bucket()

    def _send_next_bucket(self) -> None:
        bucket = self.buckets[len(self.sent)]
        sources = [tensor if tensor is self.count else _or_zeros(tensor.grad, tensor) for tensor in bucket.tensors]
        copy_all(bucket.slots, sources)
        for tensor, slot in zip(bucket.tensors, bucket.slots, strict=True):
            if tensor is not self.count:
                tensor.grad = slot
        self.sent.append(dist.all_reduce(bucket.flat, async_op=True))

    def _check_unused(self, unused: list[Tensor], has_samples: bool) -> None:
        if unused and has_samples and not self.allow_unused:
            raise no_gradient(self.names[unused[-1]])
        self.unused = set(unused)

    def _drop_gradients_that_no_rank_has(self) -> None:
        """As in one process, the optimizer must skip such a parameter, not decay it with a gradient of zero."""
        if not self.allow_unused:
            return
        users = self.count.new_tensor([parameter not in self.unused for parameter in self.names])
        dist.all_reduce(users)
        for parameter, user_count in zip(self.names, users.tolist(), strict=True):
            if not user_count:
                parameter.grad = None


def _or_zeros(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if gradient is None else gradient


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def tree_sum(leaves: range, known: Callable[[range], T | None], add: Callable[[T, T], T]) -> T:
    """The sum over a subtree. `known` gives that of any subtree which needs no adding, and None for the others."""
    value = known(leaves)
    if value is not None:
        return value
    first_half, second_half = _halves(leaves)
    return add(tree_sum(first_half, known, add), tree_sum(second_half, known, add))


def subtrees_by_rank(micros_by_rank: list[int]) -> list[list[range]]:
    """For each rank, the largest subtrees whose micro-batches are all its own, in order."""
    edges = [0, *accumulate(micros_by_rank)]
    return [_subtrees_within(range(edges[-1]), range(start, stop)) for start, stop in pairwise(edges)]


def _finish_tree(own_sums: list[Tensor], subtrees: list[list[range]], result: Tensor) -> None:
    """Put the whole tree's sum into `result`, from each rank's flat sums of its subtrees. Every rank must call it."""
    ranks = world_size()
    # Each rank adds up a slice, and then gets the others. If that saves little traffic, each adds up the whole instead.
    is_whole = (sum(map(len, subtrees)) - 2) * result.nbytes <= LARGEST_SENT_WHOLE
    slices = [flat.expand(ranks, -1) if is_whole else flat.view(ranks, -1) for flat in own_sums]
    sent = slices[0].contiguous() if len(slices) == 1 else torch.stack(slices, dim=1).flatten(0, 1)
    counts = [len(rank_subtrees) for rank_subtrees in subtrees]
    received = sent.new_empty(sum(counts), sent.shape[1])
    dist.all_to_all_single(received, sent, counts, [counts[rank()]] * ranks)
    in_order = [subtree for rank_subtrees in subtrees for subtree in rank_subtrees]
    total = tree_sum(range(in_order[-1].stop), dict(zip(in_order, received, strict=True)).get, Tensor.add_)
    if is_whole:
        result.copy_(total)
    else:
        dist.all_gather(list(result.chunk(ranks)), total)


def _halves(leaves: range) -> tuple[range, range]:
    return leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]


def _subtrees_within(tree: range, own: range) -> list[range]:
    if own.start <= tree.start and tree.stop <= own.stop:
        return [tree]
    if tree.stop <= own.start or own.stop <= tree.start:
        return []
    return [subtree for half in _halves(tree) for subtree in _subtrees_within(half, own)]


def _add_gradients(left: Gradients, right: Gradients) -> Gradients:
    sums = []
    for first, second in zip(left, right, strict=True):
        if first is None or second is None:
            sums.append(second if first is None else first)
        else:
            sums.append(first.add_(second))
    return sums
