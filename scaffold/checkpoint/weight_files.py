"""Reading the weight files that people have: torch's, safetensors, and Hugging Face folders.

Files are memory-mapped, so only the tensors that are used, and under FSDP only this rank's parts, are ever read.
"""

import argparse
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from scaffold.checkpoint.encoding import decode
from scaffold.errors import Mistake, listed, one_line
from scaffold.formats import read_record

# The weights of a Hugging Face, timm or diffusers folder, or an index of the files that they are split into.
FOLDER_FILES = [
    f"{name}{index}"
    for name in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")


def weight_file_in(folder: Path) -> Path | None:
    """The file that holds, or lists, the weights of a Hugging Face folder; None for any other folder."""
    return next((folder / name for name in FOLDER_FILES if (folder / name).is_file()), None)


def read_weight_file(path: Path) -> dict[str, Any]:
    """The state dict in a file, or in the files that an index lists."""
    if not path.is_file():
        raise Mistake(f"init_from={path}: there is no such file or folder.")
    if path.name.endswith(".index.json"):
        names = sorted(set(read_record(path).get("weight_map", {}).values()))
        return {key: value for name in names for key, value in read_weight_file(path.with_name(name)).items()}
    if path.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise Mistake(f"init_from: {path} is damaged: {one_line(error)}") from error
    return decode(_unwrapped(_load_safely(path), path))


def _load_safely(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)  # Files from before torch 1.6 are not, and cannot be mapped.
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # Many scripts save their arguments too.
            return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        holds_objects = is_zip and "Unsupported global" in str(error)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path) if holds_objects else []
        advice = f" It holds {listed(unsafe)}; if you trust it, load it and save only the weights." if unsafe else ""
        raise Mistake(f"init_from={path} is not a state dict that torch.load can read safely.{advice}") from error


def _unwrapped(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise Mistake(f"init_from={path} holds a {type(content).__name__}, not a state dict.")
    for key in WRAPPER_KEYS:
        if isinstance(content.get(key), Mapping):
            return _unwrapped(content[key], path)
    return content if isinstance(content, dict) else dict(content)
