"""A short, comparable summary of the values that an object holds, for checks that must name what has changed."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scaffold.state.hashing import hash_of
from scaffold.state.objects import Kind
from scaffold.state.walk import Node, walk

SAMPLED_ELEMENTS = 4096  # of a tensor or an array, unless it is hashed in full
SAMPLED_CHARACTERS = 1000


def outline(
    root: Any,
    name: str,
    *,
    limit: int | None = None,
    ignore: Callable[[Node], bool] = lambda node: False,
    in_full: bool = False,
) -> dict[str, str]:
    """Return a short text for each value within `root`, by a path such as `model.calls`.

    A number is shown as it is, a container by its length, and anything larger as `#` and a hash.

    Args:
        limit: how many objects to look at, the nearest first.
        ignore: picks objects to leave out, with all that they hold. Handles, such as files, are always left out.
        in_full: hash all of a large tensor, and not only its first elements.
    """

    def is_wanted(node: Node) -> bool:
        return node.kind is not Kind.HANDLE and not ignore(node)

    texts = {}
    for node in islice(walk(root, name, enter=is_wanted), limit):
        if not is_wanted(node):
            continue
        text = _summarize(node, in_full)
        if text is not None:
            texts[node.name] = text
    return texts


def _summarize(node: Node, in_full: bool) -> str | None:
    value = node.value
    if isinstance(value, int | float | np.number):
        return str(value)
    if isinstance(value, list | dict | set | deque):
        return f"{len(value)} items"
    if isinstance(value, Tensor | np.ndarray):
        if isinstance(value, Tensor) and torch.nn.parameter.is_lazy(value):
            return None
        return "#" + hash_of(value if in_full else first_elements(value))
    is_text = isinstance(value, str | bytes | range | np.generic | PurePath)
    is_table = node.kind is Kind.OPAQUE and hasattr(type(value), "__len__")  # such as a pandas DataFrame
    if is_text or is_table:
        return "#" + hash_of(str(value)[:SAMPLED_CHARACTERS])
    return None


def first_elements(array: Any) -> Any:
    """Return the first few thousand elements of a tensor or an array, without copying the rest."""
    if isinstance(array, np.ndarray):
        return array.flat[:SAMPLED_ELEMENTS]
    if type(array) is not Tensor or array.layout != torch.strided or array.is_nested:
        return None
    # Slicing one dimension at a time copies nothing, while flattening could copy the whole tensor.
    for dimension in range(array.ndim):
        if array.numel() > SAMPLED_ELEMENTS:
            length = max(SAMPLED_ELEMENTS * array.shape[dimension] // array.numel(), 1)
            array = array.narrow(dimension, 0, length)
    return array
