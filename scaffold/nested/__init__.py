"""Functions over nested containers of tensors. `tree.py` is the one traversal."""

from scaffold.nested.merge import gather
from scaffold.nested.tree import detach, map_leaves, recursive, register, to_device, to_float, to_numpy, to_tensor

__all__ = ["detach", "gather", "map_leaves", "recursive", "register", "to_device", "to_float", "to_numpy", "to_tensor"]
