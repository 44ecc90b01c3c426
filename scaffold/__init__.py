"""A PyTorch experiment template: kill a run at any moment, repeat the command, get the same bits."""

import os
from typing import Any

__all__ = ["load_model"]

# Noted before torch takes its seconds to import, so that a rank can tell whether its torchrun has died meanwhile.
# The key is this process's id, since a forked child inherits the note but has another parent.
_PARENT_ON_IMPORT = {os.getpid(): os.getppid()}


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `import scaffold` costs neither torch nor Hydra.
    if name == "load_model":
        from scaffold.building.stored import load_model

        return load_model
    raise AttributeError(f"module 'scaffold' has no attribute {name!r}")
