"""Finds out what torch's mean cross-entropy has divided by: the number of labels that are not masked, or their weight.

The mean of a whole batch is the mean of its micro-batches' means only if each is weighted by that denominator.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from scaffold.base.torch_adapter import MeanOverLabels, is_changed_in_place, watching_label_losses
from scaffold.training.metrics import OUTPUTS, Mean


class LabelMean(Mean):
    """A value that the task returned as the plain result of `cross_entropy` or `nll_loss`."""

    __slots__ = ()


def call_with_label_counts(forward: Callable[[Any], Any], data: Any) -> Any:
    """Return `forward(data)`, with a `LabelMean` in place of each value that is torch's mean over some labels."""
    with watching_label_losses() as losses:
        values = forward(data)
    if not losses or not isinstance(values, Mapping):
        return values
    by_id = {id(loss.result): loss for loss in losses}
    counted = dict(values)
    for name, value in values.items():
        if name != OUTPUTS and id(value) in by_id and not is_changed_in_place(value):
            count = _denominator(by_id[id(value)])
            counted[name] = LabelMean(value.to(torch.promote_types(value.dtype, torch.float32)) * count, count)
    return counted


def _denominator(loss: MeanOverLabels) -> Any:
    """Return a tensor, so that nothing is read from the GPU. On a CPU, a count is an int, which is faster to use."""
    is_counted = loss.target != loss.ignore_index
    if loss.weight is None:
        count = is_counted.count_nonzero()
        return count.item() if count.is_cpu else count
    weights = loss.weight.detach().float()[torch.where(is_counted, loss.target, 0).long()]
    return (weights * is_counted).sum()
