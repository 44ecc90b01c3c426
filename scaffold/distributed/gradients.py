"""Gradient sums over micro-batches and ranks, in an order that is the same on every launch.

torch's DistributedDataParallel wrapper is not used. It rebuilds its buckets after the first step of each
launch, which reorders the sum on resume, and it must see one forward for each backward, which a GAN breaks.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.distributed.world import world_size
from scaffold.errors import Mistake
from scaffold.torch_adapter import copy_all

T = TypeVar("T")
# Each bucket is twice the size of the one before, up to the largest, so that small models overlap too.
FIRST_BUCKET_BYTES = 2**20
LARGEST_BUCKET_BYTES = 2**25
ALIGNMENT = 64  # elements. Kernels may add in another order on memory that is aligned differently.


def tree_sum(items: Sequence[Any], value: Callable[[Any], T], add: Callable[[T, T], T]) -> T:
    """Add the items' values by halves, so that any power of two of ranks can each take a whole branch."""
    if len(items) == 1:
        return value(items[0])
    half = len(items) // 2
    return add(tree_sum(items[:half], value, add), tree_sum(items[half:], value, add))


def tree_all_reduce(flat: Tensor) -> None:
    """Sum over ranks in the order of `tree_sum`. Each rank adds one slice, so its traffic does not grow with them."""
    received = torch.empty_like(flat)
    dist.all_to_all_single(received, flat)
    total = tree_sum(received.chunk(world_size()), lambda piece: piece, Tensor.add_)
    dist.all_gather(list(flat.chunk(world_size())), total)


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


def make_buckets(tensors: Iterable[Tensor]) -> Iterator[Bucket]:
    """Group tensors by dtype and size, in the order in which the groups fill."""
    filling: dict[torch.dtype, list[Tensor]] = {}
    sizes: Counter[torch.dtype] = Counter()
    limit = FIRST_BUCKET_BYTES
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
    for bucket in make_buckets(tensor for tensor in tensors if tensor.layout == torch.strided):
        copy_all(bucket.slots, bucket.tensors)
        dist.broadcast(bucket.flat, 0)
        copy_all(bucket.tensors, bucket.slots)


class GradientReducer:
    """Sums gradients, and the count that they are to be divided by, over the ranks.

    A bucket is sent as soon as backward has filled it and those before it, so sending overlaps computing.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], exact: bool, allow_unused: bool) -> None:
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self.exact = exact
        self.allow_unused = allow_unused
        # The count travels in the first bucket, so that it needs no collective of its own.
        self.count = torch.zeros((), device=next(iter(self.names)).device)
        self.buckets = list(make_buckets([self.count, *reversed(self.names)]))
        self.slots: dict[Tensor, Tensor] = {}
        for bucket in self.buckets:
            self.slots.update(zip(bucket.tensors, bucket.slots, strict=True))
        self.awaited: list[set[Tensor]] = []  # for each bucket, the parameters whose gradients are still to come
        self.sent: list[Any] = []  # for each bucket sent, its pending collective or None
        self.unused: set[Tensor] = set()
        if not exact:
            # The last bucket needs no hooks: it fills as backward ends, so it has nothing to overlap with.
            for index, bucket in enumerate(self.buckets[:-1]):
                for parameter in set(bucket.tensors) - {self.count}:
                    parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))

    def start(self, count: Tensor | float) -> None:
        """Call before a step's last backward, with this rank's count."""
        self.count.fill_(count)
        self.awaited = [set(bucket.tensors) - {self.count} for bucket in self.buckets[:-1]]

    def finish(self) -> tuple[Tensor, list[Tensor]]:
        """Leave the sums in each `.grad`. Returns the global count, and the flat tensors that hold them all."""
        while len(self.sent) < len(self.buckets):
            self._send_next_bucket()
        for collective in filter(None, self.sent):
            collective.wait()
        if self.allow_unused:
            self._drop_gradients_that_no_rank_has()
        self.awaited = []
        self.sent = []
        self.unused = set()
        return self.slots[self.count], [bucket.flat for bucket in self.buckets]

    def _on_gradient(self, bucket_index: int, parameter: Tensor) -> None:
        if not self.awaited:  # This is not the step's last backward.
            return
        self.awaited[bucket_index].remove(parameter)
        while len(self.sent) < len(self.awaited) and not self.awaited[len(self.sent)]:
            self._send_next_bucket()

    def _send_next_bucket(self) -> None:
        bucket = self.buckets[len(self.sent)]
        copy_all(bucket.slots, [self._take_gradient(tensor) for tensor in bucket.tensors])
        if self.exact:
            tree_all_reduce(bucket.flat)
            self.sent.append(None)
        else:
            self.sent.append(dist.all_reduce(bucket.flat, async_op=True))

    def _take_gradient(self, tensor: Tensor) -> Tensor:
        """Return a parameter's own gradient, and make its slot in the bucket its `.grad`."""
        if tensor is self.count:
            return tensor
        gradient = tensor.grad
        tensor.grad = self.slots[tensor]
        if gradient is not None:
            return gradient
        if not self.allow_unused:
            raise Mistake(
                f"{self.names[tensor]} got no gradient; freeze it, or set distributed.unused_parameters=true."
            )
        self.unused.add(tensor)
        return torch.zeros_like(tensor)

    def _drop_gradients_that_no_rank_has(self) -> None:
        """As in one process, the optimizer must skip such a parameter, not decay it with a gradient of zero."""
        users = self.count.new_tensor([parameter not in self.unused for parameter in self.names])
        dist.all_reduce(users)
        for parameter, user_count in zip(self.names, users.tolist(), strict=True):
            if not user_count:
                parameter.grad = None


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
