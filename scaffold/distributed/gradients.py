"""Gradient sums over micro-batches and ranks, in an order that is the same on every launch.

torch's DistributedDataParallel wrapper is not used. It rebuilds its buckets after the first step of each
launch, which reorders the sum on resume, and it must see one forward for each backward, which a GAN breaks.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.distributed.world import world_size
from scaffold.errors import Mistake

T = TypeVar("T")
BUCKET_BYTES = 25 * 2**20


def tree_sum(items: Sequence[Any], value: Callable[[Any], T], add: Callable[[T, T], T]) -> T:
    """Add the items' values by halves, so that any power of two of ranks can each take a whole branch."""
    if len(items) == 1:
        return value(items[0])
    half = len(items) // 2
    return add(tree_sum(items[:half], value, add), tree_sum(items[half:], value, add))


def tree_all_reduce(flat: Tensor) -> None:
    """Sum over ranks as `tree_sum` does. Each rank adds one slice, so its traffic does not grow with them."""
    sent = nn.functional.pad(flat, (0, -len(flat) % world_size()))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    total = tree_sum(received.chunk(world_size()), lambda piece: piece, Tensor.add_)
    dist.all_gather(list(sent.chunk(world_size())), total)
    flat.copy_(sent[: len(flat)])


def buckets(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group tensors by dtype, about BUCKET_BYTES to a group, in the order in which the groups fill."""
    full: list[list[Tensor]] = []
    filling: dict[torch.dtype, list[Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        filling.setdefault(tensor.dtype, []).append(tensor)
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
        if sizes[tensor.dtype] >= BUCKET_BYTES:
            full.append(filling.pop(tensor.dtype))
            sizes[tensor.dtype] = 0
    return full + list(filling.values())


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, into: list[Tensor]) -> None:
    pieces = flat.split([tensor.numel() for tensor in into])
    torch._foreach_copy_(into, [piece.view_as(tensor) for piece, tensor in zip(pieces, into, strict=True)])


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's. Every rank must call it."""
    for bucket in buckets(tensors):
        flat = flatten(bucket)
        dist.broadcast(flat, 0)
        unflatten(flat, bucket)


class GradientSum:
    """Sums gradients, and the count that they are to be divided by, over the ranks.

    A bucket leaves as soon as backward has filled it and those before it, so sending overlaps computing.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], exact: bool, allow_unused: bool) -> None:
        self.parameters, self.exact, self.allow_unused = parameters, exact, allow_unused
        self.count = torch.zeros((), device=next(iter(parameters.values())).device)
        self.buckets = buckets([self.count, *reversed(parameters.values())])
        self.waiting: list[set[Tensor]] = []
        self.sent: list[tuple[list[Tensor], Tensor, Any]] = []
        self.unused: set[Tensor] = set()
        # The last bucket fills as backward ends, so it has nothing to overlap with.
        for index, bucket in enumerate([] if exact else self.buckets[:-1]):
            for parameter in set(bucket) - {self.count}:
                parameter.register_post_accumulate_grad_hook(lambda p, index=index: self._filled(index, p))

    def start(self, count: Tensor | float) -> None:
        """Call before a step's last backward, with this rank's count."""
        self.count.fill_(count)
        self.waiting = [set(bucket) - {self.count} for bucket in self.buckets]

    def finish(self) -> Tensor:
        """Leave the sums in each `.grad`, and return the global count."""
        while len(self.sent) < len(self.buckets):
            self._send()
        for gradients, flat, work in self.sent:
            if work is not None:
                work.wait()
            unflatten(flat, gradients)
        if self.allow_unused:  # What no rank used keeps no gradient, as it would in one process.
            parameters = list(self.parameters.values())
            used = self.count.new_tensor([parameter not in self.unused for parameter in parameters])
            dist.all_reduce(used)
            for parameter, users in zip(parameters, used.tolist(), strict=True):
                parameter.grad = parameter.grad if users else None
        self.waiting, self.sent, self.unused = [], [], set()
        return self.count

    def _filled(self, index: int, parameter: Tensor) -> None:
        if self.waiting:
            self.waiting[index].remove(parameter)
            while len(self.sent) < len(self.buckets) and not self.waiting[len(self.sent)]:
                self._send()

    def _send(self) -> None:
        bucket = self.buckets[len(self.sent)]
        gradients = [each if each is self.count else self._gradient(each) for each in bucket]
        flat = flatten(gradients)
        work = tree_all_reduce(flat) if self.exact else dist.all_reduce(flat, async_op=True)  # type: ignore[func-returns-value]
        self.sent.append((gradients, flat, work))

    def _gradient(self, parameter: Tensor) -> Tensor:
        if parameter.grad is None:
            if not self.allow_unused:
                name = next(name for name, each in self.parameters.items() if each is parameter)
                raise Mistake(f"{name} got no gradient; freeze it, or set distributed.unused_parameters=true.")
            self.unused.add(parameter)
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad
