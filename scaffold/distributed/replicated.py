"""Gradient sums over micro-batches and ranks, in an order that is the same on every launch.

torch's DistributedDataParallel wrapper is not used. It rebuilds its buckets after the first step of each
launch, which reorders the sum on resume, and it must see one forward for each backward, which a GAN breaks.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.distributed.collectives import rank, world_size
from scaffold.distributed.sharded import no_gradient
from scaffold.torch_adapter import copy_all

Gradients = list[Tensor | None]  # one for each parameter
# Each bucket is twice the size of the one before, up to the largest, so that small models overlap too.
FIRST_BUCKET_BYTES = 2**20
LARGEST_BUCKET_BYTES = 2**25
ALIGNMENT = 64  # elements. Kernels may add in another order on memory that is aligned differently.
T = TypeVar("T")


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


class GradientReducer:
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
        self.hooks = []
        # The last bucket needs no hooks: it fills as backward ends, so it has nothing to overlap with.
        for index, bucket in enumerate(self.buckets[:-1] if overlap else []):
            for parameter in set(bucket.tensors) - {self.count}:
                self.hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)))

    def start(self, count: Tensor | float, overlap: bool) -> None:
        """Call before a step's last backward, with this rank's count."""
        self.count.fill_(count)
        self.awaited = [set(bucket.tensors) - {self.count} for bucket in self.buckets[:-1] if overlap]

    def finish(self, has_samples: bool) -> None:
        """Leave the sums in each `.grad`, and in `summed_count`."""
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
        """As `finish`, but in the order of `exact.py`, from this rank's sum for each of its subtrees."""
        by_parameter = [dict(zip(self.names, gradients, strict=True)) for gradients in sums]
        unused = [parameter for parameter in self.names if all(part[parameter] is None for part in by_parameter)]
        self._check_unused(unused, has_samples)
        by_parameter[0][self.count] = self.count.fill_(count)
        for bucket in self.buckets:
            flats = []
            for gradients in by_parameter:
                copy_all(bucket.slots, [_or_zeros(gradients.pop(tensor, None), tensor) for tensor in bucket.tensors])
                flats.append(bucket.flat if len(sums) == 1 else bucket.flat.clone())
            finish_tree(flats, subtrees, bucket.flat)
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


def finish_tree(own_sums: list[Tensor], subtrees: list[list[range]], result: Tensor) -> None:
    """Put the whole tree's sum into `result`, from each rank's flat sums of its subtrees. Every rank must call it."""
    ranks = world_size()
    slices = [flat.view(ranks, -1) for flat in own_sums]
    sent = slices[0] if len(slices) == 1 else torch.stack(slices, dim=1).flatten(0, 1)
    counts = [len(rank_subtrees) for rank_subtrees in subtrees]
    received = sent.new_empty(sum(counts), sent.shape[1])
    dist.all_to_all_single(received, sent, counts, [counts[rank()]] * ranks)
    in_order = [subtree for rank_subtrees in subtrees for subtree in rank_subtrees]
    total = tree_sum(range(in_order[-1].stop), dict(zip(in_order, received, strict=True)).get, Tensor.add_)
    dist.all_gather(list(result.chunk(ranks)), total)


def _halves(leaves: range) -> tuple[range, range]:
    return leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]


def _subtrees_within(tree: range, own: range) -> list[range]:
    if own.start <= tree.start and tree.stop <= own.stop:
        return [tree]
    if tree.stop <= own.start or own.stop <= tree.start:
        return []
    return [subtree for half in _halves(tree) for subtree in _subtrees_within(half, own)]
