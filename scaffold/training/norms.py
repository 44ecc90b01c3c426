"""Computes the norms of the weights and the gradients by module, and groups the modules of a large model."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.distributed.collectives import all_gather_object, local_part, world_size
from scaffold.nested.tree import floats
from scaffold.nested.wrappers import is_wrapper
from scaffold.training.parts import Parts

Squares = dict[str, float]  # the squared norm of each tensor, by the name of its parameter
MOST_GROUPS = 48


def modules_by_name(task: object) -> dict[str, nn.Module]:
    """Return all of a task's modules. The model's have their names in `named_modules`, and the others their paths."""
    parts = Parts.of(task)
    named: dict[nn.Module, str] = {}
    for path, outermost in sorted(parts.modules.items(), key=lambda item: item[0] != "model"):
        for name, module in outermost.named_modules(prefix="" if path == "model" else path):
            named.setdefault(module, name)
    return {name: module for module, name in named.items()}


def parameters_by_name(task: object) -> dict[str, nn.Parameter]:
    """Return the parameters of `modules_by_name`. One that several modules share is listed under each of them."""
    parameters = {}
    for module_name, module in modules_by_name(task).items():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            is_plain = isinstance(parameter, DTensor) or not is_wrapper(parameter)
            if is_plain and parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
                parameters[name] = parameter
    return parameters


def squared_norms(tensors: Mapping[str, Tensor], scale: float = 1.0) -> Squares:
    """Return the squared norm of each whole tensor, divided by `scale`. Every rank must call it."""
    own = dict(zip(tensors, floats([_own_share(tensor) for tensor in tensors.values()]), strict=True))
    squares: Squares = {}
    for shares in all_gather_object(own):
        for name, share in shares.items():
            squares[name] = squares.get(name, 0.0) + share / scale**2
    return squares


def gradients_among(parameters: Mapping[str, nn.Parameter], wanted: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the gradients of those named parameters that are in `wanted`, and have one."""
    ids = set(map(id, wanted))
    return {name: each.grad for name, each in parameters.items() if id(each) in ids and each.grad is not None}


def norm_of(names: Iterable[str], squares: Squares, parameters: Mapping[str, nn.Parameter]) -> float | None:
    """Return the norm of these parameters together, or None if `squares` has none. A shared one counts once."""
    by_tensor = {id(parameters[name]): squares[name] for name in names if name in squares}
    if not by_tensor:
        return None
    return math.sqrt(sum(by_tensor.values()))


def groups_of(names: list[str]) -> dict[str, list[str]]:
    """Divide the names of parameters into at most `MOST_GROUPS` groups, each named after its module.

    Modules are split into their children, level by level, while the groups stay few enough. The children of a very
    long list are joined into ranges, such as `blocks.0-3`.
    """
    groups = {"": names}
    splittable = [""]
    while splittable:
        children = {parent: _children(parent, groups[parent]) for parent in splittable}
        children = {parent: found for parent, found in children.items() if found}
        room = MOST_GROUPS - len(groups) + len(children)
        if sum(map(len, children.values())) > room:
            longest = max(children, key=lambda parent: len(children[parent]))
            if len(children[longest]) < MOST_GROUPS / 2:  # It is no long list, so this level is fine enough.
                break
            return _replaced(groups, {longest: _joined(longest, children[longest], MOST_GROUPS - len(groups) + 1)})
        groups = _replaced(groups, children)
        splittable = [name for found in children.values() for name in found if name not in found[name]]
    return groups


def _children(parent: str, names: list[str]) -> dict[str, list[str]]:
    """Split a module's parameters by its children, or return {} if it has none. Each of its own is a group alone."""
    prefix = f"{parent}." if parent else ""
    children: dict[str, list[str]] = {}
    for name in names:
        children.setdefault(prefix + name.removeprefix(prefix).partition(".")[0], []).append(name)
    has_child_module = not set(children) <= set(names)
    return children if has_child_module or not parent else {}


def _joined(parent: str, children: dict[str, list[str]], most: int) -> dict[str, list[str]]:
    names = list(children)
    size = math.ceil(len(names) / most)
    ranges: dict[str, list[str]] = {}
    for start in range(0, len(names), size):
        members = names[start : start + size]
        label = members[0]
        if len(members) > 1:
            label += f"-{members[-1].removeprefix(f'{parent}.')}"
        ranges[label] = [name for member in members for name in children[member]]
    return ranges


def _replaced(groups: dict[str, list[str]], parts: dict[str, dict[str, list[str]]]) -> dict[str, list[str]]:
    """Return the groups, in their order, with some replaced by their parts."""
    result: dict[str, list[str]] = {}
    for name, members in groups.items():
        result |= parts.get(name, {name: members})
    return result


def _own_share(tensor: Tensor) -> Tensor:
    """Return this rank's part of a squared norm, such that the parts of all ranks add up to it."""
    copies = world_size()
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        copies = math.prod(mesh.size(axis) for axis, each in enumerate(tensor.placements) if each.is_replicate())
    values = local_part(tensor.detach())
    if values.is_sparse:
        values = values.coalesce().values()
    if values.element_size() == 1:  # Float8 has no arithmetic.
        values = values.float()
    dtype = torch.float32 if values.is_mps else torch.float64  # The square of a large norm overflows in float32.
    return torch.linalg.vector_norm(values, dtype=dtype).square() / copies
