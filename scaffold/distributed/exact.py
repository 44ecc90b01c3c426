"""`determinism=exact`: gradient sums that round alike on any number of processes.

The gradients of a step's micro-batches are added by halves, as one binary tree that does not depend on the ranks.
Each rank has a run of neighbouring micro-batches, and adds up the largest subtrees that lie within it. The ranks
then finish the tree together, each for one slice of the parameters.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from scaffold.distributed.world import rank, world_size

T = TypeVar("T")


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
