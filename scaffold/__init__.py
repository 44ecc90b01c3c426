"""A PyTorch experiment template: kill a run at any moment, repeat the command, get the same bits."""

from typing import Any

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `import scaffold` costs neither torch nor Hydra.
    if name == "load_model":
        from scaffold.runs.stored import load_model

        return load_model
    raise AttributeError(f"module 'scaffold' has no attribute {name!r}")
