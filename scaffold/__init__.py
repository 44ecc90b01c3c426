"""A PyTorch experiment template: kill a run at any moment, repeat the command, and get bitwise identical results."""

import os
from typing import Any

__all__ = ["load_model"]

# The parent's process id is recorded before torch takes seconds to import, so that a rank can tell whether torchrun
# has died in the meantime. The key is this process's id, since a forked child inherits the dict but has another parent.
_PARENT_ON_IMPORT = {os.getpid(): os.getppid()}


def __getattr__(name: str) -> Any:
    """Import `load_model` on first use, so that `import scaffold` loads neither torch nor Hydra."""
    if name == "load_model":
        from scaffold.building.stored import load_model

        return load_model
    raise AttributeError(f"module 'scaffold' has no attribute {name!r}")
