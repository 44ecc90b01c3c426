"""Computes and clips the norm of all gradients together. torch's own functions do not accept sparse gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from scaffold.distributed.collectives import full_tensor


def gradient_norm(parameters: Sequence[Tensor]) -> Tensor:
    """Return the norm of the parameters' gradients. Under FSDP, every rank must call it."""
    return full_tensor(nn.utils.get_total_norm(_dense_values(parameters)))


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down to `max_norm` if their norm is larger, and return the norm that they had."""
    if not any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters):
        return full_tensor(nn.utils.clip_grad_norm_(parameters, max_norm))
    norm = gradient_norm(parameters)
    factor = torch.clamp(max_norm / (norm + 1e-6), max=1.0)  # as in torch
    for values in _dense_values(parameters):
        values.mul_(factor)
    return norm


def _dense_values(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return each gradient or, for a sparse one, a view of its values once those of the same index are summed."""
    values = []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values.append(parameter.grad.values())
        else:
            values.append(parameter.grad)
    return values
