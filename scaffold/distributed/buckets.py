"""Packs many tensors into a few flat ones, called buckets, to broadcast them or to sum gradients over the ranks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from scaffold.base.markers import Handle
from scaffold.base.torch_adapter import copy_all
from scaffold.distributed.collectives import world_size
from scaffold.distributed.summation_tree import finish_tree
from scaffold.errors import Mistake
from scaffold.nested.wrappers import is_wrapper, plain_tensors

Gradients = list[Tensor | None]  # one for each parameter
# Each bucket is twice the size of the one before, up to the largest, so that small models overlap with backward too.
FIRST_BUCKET_BYTES = 2**20
LARGEST_BUCKET_BYTES = 2**25
ALIGNMENT = 64  # elements. Kernels may add in a different order on memory that is aligned differently.


class Bucket:
    """One flat tensor to send. It has a slot, which is a view into it, for each of several tensors of one dtype."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        slot_lengths = [_round_up(tensor.numel(), ALIGNMENT) for tensor in tensors]
        length = _round_up(sum(slot_lengths), world_size())  # `finish_tree` gives each rank an equal slice.
        self.flat = tensors[0].new_zeros(length)
        self.slots = []
        offset = 0
        for tensor, slot_length in zip(tensors, slot_lengths, strict=True):
            gradient_strides = torch.empty_like(tensor, device="meta").stride()
            self.slots.append(self.flat.as_strided(tensor.shape, gradient_strides, offset))
            offset += slot_length


def make_buckets(tensors: Iterable[Tensor], overlap: bool) -> Iterator[Bucket]:
    """Group tensors into buckets by dtype and size, and yield the buckets in the order in which they fill.

    Each bucket costs a wait for the other ranks, so small ones are used only if they can `overlap` with backward.
    """
    filling: dict[torch.dtype, list[Tensor]] = {}
    filled_bytes: Counter[torch.dtype] = Counter()
    limit = FIRST_BUCKET_BYTES if overlap else LARGEST_BUCKET_BYTES
    for tensor in tensors:
        dtype = tensor.dtype
        filling.setdefault(dtype, []).append(tensor)
        filled_bytes[dtype] += tensor.nbytes
        if filled_bytes[dtype] >= limit:
            yield Bucket(filling.pop(dtype))
            filled_bytes[dtype] = 0
            limit = min(2 * limit, LARGEST_BUCKET_BYTES)
    yield from map(Bucket, filling.values())


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite the dense tensors with rank 0's. Every rank must call it."""
    dense = []
    for tensor in tensors:
        if is_wrapper(tensor):
            dense += plain_tensors(tensor)
        elif tensor.layout == torch.strided:
            dense.append(tensor)
    for bucket in make_buckets(dense, overlap=False):
        copy_all(bucket.slots, bucket.tensors)
        dist.broadcast(bucket.flat.view(torch.uint8), 0)  # gloo rejects some dtypes, such as float8.
        copy_all(bucket.tensors, bucket.slots)


def no_gradient_error(name: str) -> Mistake:
    """Return the error for a trainable parameter that backward did not reach."""
    return Mistake(f"{name} got no gradient; freeze it, or set distributed.unused_parameters=true.")


class GradientReducer(Handle):
    """Sums the gradients over the ranks, together with the count of samples or tokens that they are divided by.

    With `overlap`, a bucket is sent as soon as backward has filled it and all buckets before it.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], overlap: bool, allow_unused: bool) -> None:
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self.parameters = list(self.names)
        self.allow_unused = allow_unused
        # The count travels in the first bucket, so that it needs no collective of its own.
        self.count = torch.zeros((), device=self.parameters[0].device)
        self.buckets = list(make_buckets([self.count, *reversed(self.parameters)], overlap))
        self.slots: dict[Tensor, Tensor] = {}
        for bucket in self.buckets:
            self.slots.update(zip(bucket.tensors, bucket.slots, strict=True))
        self.summed_count = self.slots[self.count]
        self.flat_gradients = [bucket.flat for bucket in self.buckets]
        self.awaited: list[set[Tensor]] = []  # for each bucket, the parameters whose gradients are still to come
        self.sent: list[Any] = []  # the pending all-reduce of each bucket that has been sent
        self.unused: set[Tensor] = set()
        self.hooks: list[RemovableHandle] = []
        if overlap:
            self._register_hooks()

    def start(self, count: Tensor | float, overlap: bool) -> None:
        """Prepare for a step's last backward pass, given this rank's count."""
        self.count.fill_(count)
        self.awaited = self._parameters_of_early_buckets() if overlap else []

    def finish(self, has_samples: bool) -> None:
        """Send the remaining buckets and wait for all, after which each `.grad` is the sum over the ranks."""
        if not has_samples:
            self.count.zero_()
        unused = [parameter for parameter in self.parameters if parameter.grad is None]
        self._record_unused(unused, has_samples)
        while len(self.sent) < len(self.buckets):
            self._send_next_bucket()
        for collective in self.sent:
            collective.wait()
        self.awaited = []
        self.sent = []
        self._drop_gradients_that_no_rank_has()

    def finish_as_tree(self, sums: list[Gradients], subtrees: list[list[range]], has_samples: bool) -> None:
        """Do what `finish` does in the order of the summation tree.

        `sums` has the gradients of each of this rank's subtrees, followed by that subtree's count.
        """
        subtree_sums = [dict(zip([*self.parameters, self.count], gradients, strict=True)) for gradients in sums]
        unused = []
        for parameter in self.parameters:
            if all(gradients[parameter] is None for gradients in subtree_sums):
                unused.append(parameter)
        self._record_unused(unused, has_samples)

        for bucket in self.buckets:
            flat_sums = []
            for gradients in subtree_sums:
                sources = [_or_zeros(gradients.pop(tensor, None), tensor) for tensor in bucket.tensors]
                copy_all(bucket.slots, sources)
                flat_sums.append(bucket.flat if len(sums) == 1 else bucket.flat.clone())
            finish_tree(flat_sums, subtrees, bucket.flat)
        for parameter in self.parameters:
            parameter.grad = self.slots[parameter]
        self._drop_gradients_that_no_rank_has()

    def _parameters_of_early_buckets(self) -> list[set[Tensor]]:
        """Return the parameters of each bucket except the last, which fills only as backward ends."""
        return [set(bucket.tensors) - {self.count} for bucket in self.buckets[:-1]]

    def _register_hooks(self) -> None:
        for index, parameters in enumerate(self._parameters_of_early_buckets()):
            hook = partial(self._on_gradient, index)
            for parameter in parameters:
                self.hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _on_gradient(self, bucket_index: int, parameter: Tensor) -> None:
        if not self.awaited:  # This is not the step's last backward pass.
            return
        self.awaited[bucket_index].remove(parameter)
        for still_awaited in self.awaited[len(self.sent) :]:
            if still_awaited:
                break
            self._send_next_bucket()

    def _send_next_bucket(self) -> None:
        bucket = self.buckets[len(self.sent)]
        sources = []
        for tensor in bucket.tensors:
            if tensor is self.count:
                sources.append(tensor)
            else:
                sources.append(_or_zeros(tensor.grad, tensor))
        copy_all(bucket.slots, sources)
        for tensor, slot in zip(bucket.tensors, bucket.slots, strict=True):
            if tensor is not self.count:
                tensor.grad = slot
        self.sent.append(dist.all_reduce(bucket.flat, async_op=True))

    def _record_unused(self, unused: list[Tensor], has_samples: bool) -> None:
        """Remember which parameters got no gradient on this rank, or raise if that is not allowed."""
        if unused and has_samples and not self.allow_unused:
            raise no_gradient_error(self.names[unused[-1]])
        self.unused = set(unused)

    def _drop_gradients_that_no_rank_has(self) -> None:
        """Set such gradients to None, as on one process, so that the optimizer does not apply weight decay to them."""
        if not self.allow_unused:
            return
        is_used = [parameter not in self.unused for parameter in self.parameters]
        ranks_using = self.count.new_tensor(is_used)
        dist.all_reduce(ranks_using)
        for parameter, ranks in zip(self.parameters, ranks_using.tolist(), strict=True):
            if not ranks:
                parameter.grad = None


def _or_zeros(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if gradient is None else gradient


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
