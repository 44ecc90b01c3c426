"""Functions on nested containers of tensors, such as batches. They all traverse containers through `tree.py`."""

from scaffold.nested.merge import gather
from scaffold.nested.tree import detach, map_leaves, recursive, register, to_device, to_float, to_numpy, to_tensor

__all__ = ["detach", "gather", "map_leaves", "recursive", "register", "to_device", "to_float", "to_numpy", "to_tensor"]
