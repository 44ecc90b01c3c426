"""Handles *packed weights*: frozen parameters whose class keeps, in attributes, what is needed to read their bytes.

The 4-bit and 8-bit weights of bitsandbytes are of this kind. Unlike a wrapper tensor, such a parameter has memory of
its own, and `detach` returns those bytes without the attributes.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from scaffold.state import objects
from scaffold.state.objects import HOLDER, kind_of
from scaffold.state.walk import Node, attribute_nodes, traverse


def is_packed_weight(value: Any) -> bool:
    """Return whether a value is a frozen instance of a subclass of nn.Parameter, with attributes."""
    cls = type(value)
    if cls is nn.Parameter or not issubclass(cls, nn.Parameter) or nn.parameter.is_lazy(value):
        return False
    return not value.requires_grad and bool(vars(value))


class WeightFormat:
    """Remembers which memory and which attributes a packed weight has, without copying any values.

    A forward pass may replace both. bitsandbytes does so in eval mode on some CPUs, with a format that is less precise
    and has no gradients.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._data = weight.data
        holders = [weight]
        holders += [node.value for node in _nodes_in(weight) if _is_helper(node.value)]
        self._attributes = [(holder, objects.attributes_of(holder)) for holder in holders]

    def restore(self) -> None:
        """Give the weight that memory and those attributes back."""
        self._weight.data = self._data
        for holder, attributes in self._attributes:
            added = objects.attributes_of(holder).keys() - attributes.keys()
            objects.change_attributes(holder, attributes, removed=added)


@contextmanager
def weight_formats_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """After the block, each packed weight of the modules is in the format that it had before."""
    formats = []
    for module in modules:
        formats += [WeightFormat(weight) for weight in module.parameters() if is_packed_weight(weight)]
    try:
        yield
    finally:
        for weight_format in formats:
            weight_format.restore()


def load_weights(module: nn.Module, state: dict[str, Any], strict: bool = True) -> None:
    """Call a module's `load_state_dict`, and also load the entries that `scale_keys` lists."""
    state = copy.copy(state)
    for name, keys in scale_keys(module).items():
        if name in state:
            scales = {key: state.pop(key) for key in keys}
            _load_scales(module.get_parameter(name), state[name], scales)
    if strict:  # A user's override may have no such argument.
        module.load_state_dict(state)
    else:
        module.load_state_dict(state, strict=False)


def scale_keys(module: nn.Module) -> dict[str, list[str]]:
    """Return, by the name of each 4-bit weight, the keys under which the module's state dict has its scales.

    bitsandbytes saves keys such as `weight.absmax`, which its layers cannot load. Only `from_prequantized` reads them.
    """
    parameters = module.named_parameters(remove_duplicate=False)
    names = {name for name, parameter in parameters if hasattr(parameter, "from_prequantized")}
    if not names:
        return {}
    keys_by_name: dict[str, list[str]] = {}
    for key in module.state_dict():
        prefix = key
        while prefix:
            prefix = prefix.rpartition(".")[0]
            if prefix in names:
                keys_by_name.setdefault(prefix, []).append(key)
    return keys_by_name


@torch.no_grad()
def _load_scales(weight: Any, data: Tensor, scales: dict[str, Tensor]) -> None:
    """Copy the scales in place, because the layer refers to them too."""
    loaded = weight.from_prequantized(data, scales, device="cpu")
    sources = {node.name: node.value for node in _nodes_in(loaded)}
    for node in _nodes_in(weight):
        if isinstance(node.value, Tensor) and node.value is not weight and node.name in sources:
            node.value.copy_(sources[node.name])


def _nodes_in(weight: Tensor) -> Iterator[Node]:
    """Yield a weight, its attributes, and those of the helper objects among them."""

    def children_of(node: Node) -> Iterator[Node]:
        if node is root or _is_helper(node.value):
            yield from attribute_nodes(node)

    root = Node("", weight, objects.ARRAY)
    return traverse(root, children_of)


def _is_helper(value: Any) -> bool:
    """Return whether a value is an ordinary object. A weight may also refer to its layer, which is not a part of it."""
    cls = type(value)
    return kind_of(cls) is HOLDER and objects.base_of(cls) is object and not isinstance(value, nn.Module)
