"""Gradient sums over micro-batches and ranks, in an order that is the same on every launch.

torch's DistributedDataParallel wrapper is not used. It rebuilds its buckets after the first step of each
launch, which reorders the sum on resume, and it must see one forward for each backward, which a GAN breaks.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.distributed.world import world_size
from scaffold.errors import Mistake

T = TypeVar("T")
# Each bucket is twice the size of the one before, up to the largest, so that small models overlap too.
FIRST_BUCKET_BYTES, LARGEST_BUCKET_BYTES = 2**20, 2**25
ALIGNMENT = 64  # elements; kernels may add in another order on memory that is aligned otherwise


def tree_sum(items: Sequence[Any], value: Callable[[Any], T], add: Callable[[T, T], T]) -> T:
    """Add the items' values by halves, so that any power of two of ranks can each take a whole branch."""
    if len(items) == 1:
        return value(items[0])
    half = len(items) // 2
    return add(tree_sum(items[:half], value, add), tree_sum(items[half:], value, add))


def tree_all_reduce(flat: Tensor) -> None:
    """Sum over ranks as `tree_sum` does. Each rank adds one slice, so its traffic does not grow with them."""
    received = torch.empty_like(flat)
    dist.all_to_all_single(received, flat)
    total = tree_sum(received.chunk(world_size()), lambda piece: piece, Tensor.add_)
    dist.all_gather(list(flat.chunk(world_size())), total)


class Bucket:
    """One flat tensor to send, with a slot for each of several tensors of one dtype."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        *starts, end = accumulate((each.numel() + -each.numel() % ALIGNMENT for each in tensors), initial=0)
        self.flat = tensors[0].new_zeros(end + -end % world_size())
        strides = [torch.empty_like(each, device="meta").stride() for each in tensors]  # as its gradient has
        self.slots = list(map(self.flat.as_strided, (each.shape for each in tensors), strides, starts))


def buckets(tensors: Iterable[Tensor]) -> Iterator[Bucket]:
    """Group tensors by dtype and size, in the order in which the groups fill."""
    filling: dict[torch.dtype, list[Tensor]] = {}
    sizes: Counter[torch.dtype] = Counter()
    limit = FIRST_BUCKET_BYTES
    for tensor in tensors:
        filling.setdefault(tensor.dtype, []).append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
        if sizes[tensor.dtype] >= limit:
            yield Bucket(filling.pop(tensor.dtype))
            sizes[tensor.dtype], limit = 0, min(2 * limit, LARGEST_BUCKET_BYTES)
    yield from map(Bucket, filling.values())


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Overwrite the dense tensors with rank 0's. Every rank must call it."""
    for bucket in buckets(each for each in tensors if each.layout == torch.strided):
        torch._foreach_copy_(bucket.slots, bucket.tensors)
        dist.broadcast(bucket.flat, 0)
        torch._foreach_copy_(bucket.tensors, bucket.slots)


class GradientSum:
    """Sums gradients, and the count that they are to be divided by, over the ranks.

    A bucket leaves as soon as backward has filled it and those before it, so sending overlaps computing.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], exact: bool, allow_unused: bool) -> None:
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self.exact, self.allow_unused = exact, allow_unused
        self.count = torch.zeros((), device=next(iter(self.names)).device)  # It travels with the gradients.
        self.buckets = list(buckets([self.count, *reversed(self.names)]))
        self.slots = {each: slot for b in self.buckets for each, slot in zip(b.tensors, b.slots, strict=True)}
        self.waiting: list[set[Tensor]] = []
        self.sent: list[Any] = []
        self.unused: set[Tensor] = set()
        # The last bucket fills as backward ends, so it has nothing to overlap with.
        for index, bucket in enumerate([] if exact else self.buckets[:-1]):
            for parameter in set(bucket.tensors) - {self.count}:
                parameter.register_post_accumulate_grad_hook(partial(self._filled, index))

    def start(self, count: Tensor | float) -> None:
        """Call before a step's last backward, with this rank's count."""
        self.count.fill_(count)
        self.waiting = [set(bucket.tensors) - {self.count} for bucket in self.buckets[:-1]]

    def finish(self) -> tuple[Tensor, list[Tensor]]:
        """Leave the sums in each `.grad`. Returns the global count, and the flat tensors that hold them all."""
        while len(self.sent) < len(self.buckets):
            self._send()
        for work in filter(None, self.sent):
            work.wait()
        if self.allow_unused:  # What no rank used keeps no gradient, as it would in one process.
            used = self.count.new_tensor([parameter not in self.unused for parameter in self.names])
            dist.all_reduce(used)
            for parameter, users in zip(self.names, used.tolist(), strict=True):
                parameter.grad = parameter.grad if users else None
        self.waiting, self.sent, self.unused = [], [], set()
        return self.slots[self.count], [bucket.flat for bucket in self.buckets]

    def _filled(self, index: int, parameter: Tensor) -> None:
        if self.waiting:
            self.waiting[index].remove(parameter)
            while len(self.sent) < len(self.waiting) and not self.waiting[len(self.sent)]:
                self._send()

    def _send(self) -> None:
        bucket = self.buckets[len(self.sent)]
        torch._foreach_copy_(bucket.slots, [self._take(each) for each in bucket.tensors])
        if self.exact:
            tree_all_reduce(bucket.flat)
        self.sent.append(None if self.exact else dist.all_reduce(bucket.flat, async_op=True))

    def _take(self, tensor: Tensor) -> Tensor:
        """A parameter's own gradient, whose place its slot now takes."""
        if tensor is self.count:
            return tensor
        gradient, tensor.grad = tensor.grad, self.slots[tensor]
        if gradient is not None:
            return gradient
        if not self.allow_unused:
            raise Mistake(
                f"{self.names[tensor]} got no gradient; freeze it, or set distributed.unused_parameters=true."
            )
        self.unused.add(tensor)
        return torch.zeros_like(tensor)
