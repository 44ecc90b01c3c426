"""Adds gradients in an order that does not depend on the number of processes, for `determinism=exact`.

The micro-batches of a step are the leaves of one binary tree, and each node is the sum of its two halves. A subtree is
written as the range of its leaves. Each rank has consecutive micro-batches, and sums the largest subtrees that lie
within them. The ranks then finish the tree together, each for one slice of the parameters.
"""

from collections.abc import Callable
from itertools import accumulate, chain, pairwise
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from scaffold.distributed.collectives import rank, world_size

MAX_EXTRA_BYTES = 2**18  # how much more a rank may send if that saves a collective
T = TypeVar("T")


def tree_sum(leaves: range, known: Callable[[range], T | None], add: Callable[[T, T], T]) -> T:
    """Return the sum of a subtree. `known` returns a subtree's sum if that needs no adding, and otherwise None."""
    value = known(leaves)
    if value is not None:
        return value
    left_half, right_half = _halves(leaves)
    left = tree_sum(left_half, known, add)
    right = tree_sum(right_half, known, add)
    return add(left, right)


def subtrees_by_rank(micros_by_rank: list[int]) -> list[list[range]]:
    """Return, for each rank, the largest subtrees that have only its micro-batches, given how many each rank has."""
    tree = range(sum(micros_by_rank))
    edges = accumulate(micros_by_rank, initial=0)
    return [_subtrees_within(tree, range(start, stop)) for start, stop in pairwise(edges)]


def finish_tree(own_sums: list[Tensor], subtrees: list[list[range]], result: Tensor) -> None:
    """Write the sum of the whole tree into `result`. Every rank must call it.

    `own_sums` has a flat tensor for each of this rank's subtrees, and `subtrees` is what `subtrees_by_rank` returned.
    """
    ranks = world_size()
    all_subtrees = list(chain.from_iterable(subtrees))
    counts = list(map(len, subtrees))
    # Usually each rank sums one slice, and a second collective gathers the slices. If slicing saves little traffic,
    # each rank sums the whole tensors instead.
    extra_bytes = (len(all_subtrees) - 2) * result.nbytes
    sends_whole = extra_bytes <= MAX_EXTRA_BYTES

    # Each of these tensors has a row for each receiving rank.
    if sends_whole:
        outgoing = [flat.expand(ranks, -1) for flat in own_sums]
    else:
        outgoing = [flat.view(ranks, -1) for flat in own_sums]
    sent = _interleave_rows(outgoing)
    received = sent.new_empty(len(all_subtrees), sent.shape[1])
    dist.all_to_all_single(received, sent, counts, [counts[rank()]] * ranks)

    sum_by_subtree = dict(zip(all_subtrees, received, strict=True))
    tree = range(all_subtrees[-1].stop)
    total = tree_sum(tree, sum_by_subtree.get, Tensor.add_)
    if sends_whole:
        result.copy_(total)
    else:
        dist.all_gather(list(result.chunk(ranks)), total)


def _interleave_rows(tensors: list[Tensor]) -> Tensor:
    """Return a contiguous tensor with the first row of each tensor, then the second row of each, and so on."""
    if len(tensors) == 1:  # This may need no copy.
        return tensors[0].contiguous()
    return torch.stack(tensors, dim=1).flatten(0, 1)


def _halves(leaves: range) -> tuple[range, range]:
    middle = len(leaves) // 2
    return leaves[:middle], leaves[middle:]


def _subtrees_within(tree: range, own: range) -> list[range]:
    if own.start <= tree.start and tree.stop <= own.stop:
        return [tree]
    if tree.stop <= own.start or own.stop <= tree.start:
        return []
    left_half, right_half = _halves(tree)
    return _subtrees_within(left_half, own) + _subtrees_within(right_half, own)
