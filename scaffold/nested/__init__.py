"""Functions over nested containers of tensors.

`tree.py` is the one traversal, `convert.py` changes leaves with it, and `merge.py` is `gather`.
For the library's own use, `digest.py` fingerprints a structure, and `reachable.py` looks into any object.
"""

from scaffold.nested.merge import gather
from scaffold.nested.tree import detach, map_leaves, recursive, register, to_device, to_float, to_numpy, to_tensor

__all__ = ["detach", "gather", "map_leaves", "recursive", "register", "to_device", "to_float", "to_numpy", "to_tensor"]
