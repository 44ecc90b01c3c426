"""Activation checkpointing: a block's forward pass runs again in backward, and must then change nothing."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from scaffold.errors import Mistake

Buffers = dict[tuple[nn.Module, str], Tensor]  # by the module that holds each, and its name there


def recompute_in_backward(block: nn.Module) -> None:
    """Have a block keep only its inputs for backward, in place."""
    block.forward = functools.partial(_checkpointed, block, block.forward)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    args = tuple(map(_without_cache, args))
    forward = functools.partial(forward, **{name: _without_cache(value) for name, value in kwargs.items()})
    if torch.compiler.is_compiling():  # A compiled backward repeats no side effect.
        return checkpoint(forward, *args, use_reentrant=False)
    # The second pass works on copies of the buffers as they are now, so BatchNorm counts the batch only once.
    copies = {place: buffer.clone() for place, buffer in _buffers_of(block).items()}
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _holding(copies)))


def _without_cache(value: Any) -> Any:
    """transformers passes each block a cache of keys and values, to which a second pass would append again."""
    if not any(
        kind.__name__ == "Cache" and kind.__module__.startswith("transformers.") for kind in type(value).__mro__
    ):
        return value
    if value.get_seq_length():
        raise Mistake("Activation checkpointing cannot recompute a block that is given past keys and values.")
    return None


def _buffers_of(block: nn.Module) -> Buffers:
    return {(owner, name): buffer for owner in block.modules() for name, buffer in owner.named_buffers(recurse=False)}


@contextmanager
def _holding(buffers: Buffers) -> Iterator[None]:
    originals = {(owner, name): getattr(owner, name) for owner, name in buffers}
    try:
        for (owner, name), buffer in buffers.items():
            setattr(owner, name, buffer)
        yield
    finally:
        for (owner, name), buffer in originals.items():
            setattr(owner, name, buffer)
