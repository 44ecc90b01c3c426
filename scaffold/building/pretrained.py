"""`init_from`: a model's first weights, from a checkpoint, a torch or safetensors file, or a Hugging Face folder.

Files are memory-mapped, so only the tensors that are used, and under FSDP only this rank's parts, are ever read.
"""

import argparse
import logging
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from scaffold.base.formats import read_record
from scaffold.base.patterns import matches, matches_any
from scaffold.base.remote import address_of, fetched
from scaffold.checkpoint.format import SHARDS, read_weights
from scaffold.distributed.collectives import broadcast_object, shard_like
from scaffold.errors import Mistake, comma_list, one_line
from scaffold.folder.checkpoints import MANIFEST, checksum, read_checksums
from scaffold.folder.folder import RunFolder, open_run
from scaffold.state.encoding import decode
from scaffold.state.hashing import hash_of

log = logging.getLogger(__name__)
# The weights of a Hugging Face, timm or diffusers folder, or an index of the files that they are split into.
FOLDER_FILES = [
    f"{name}{index}"
    for name in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")


@contextmanager
def found_weights(address: str) -> Iterator[Path]:
    """The file or checkpoint at a path or URL. A run stands for its best checkpoint. Every rank must call it."""
    with open_run(address) as path:
        source = _weights_at(path)
        yield source.with_name(broadcast_object(source.name))  # A live run's best may change between two ranks' looks.


def hash_of_weights(source: Path) -> str:
    """What tells these weights from any others, wherever they lie."""
    if source.is_dir():
        files = read_checksums(source)
        is_sharded = any(name.startswith(SHARDS) for name in files)  # It gets its `model.pt` later, or never.
        prefixes = "shards/__" if is_sharded else ("model", "ema", "frozen")
        return hash_of([files[name] for name in sorted(files) if name.startswith(prefixes)])
    return hash_of([checksum(fetched(part)) for part in _parts_of(source)])


def _weights_at(path: Path) -> Path:
    for checkpoint in (path, path.parent):  # `best` and `latest` may be text files, or be absent from a mirror.
        if run := RunFolder.around(checkpoint):
            path = run.checkpoint(checkpoint.name) / path.relative_to(checkpoint)
    if RunFolder(path).checkpoints.steps() or RunFolder(path).holds_run():
        return RunFolder(path).checkpoint()
    if fetched(path).is_file() or fetched(path / MANIFEST).exists():
        return path
    if file := weight_file_in(path):
        return file
    if RunFolder(path).holds_sweep():
        raise Mistake(f"init_from={path} is a sweep; name one of its jobs.")
    if not path.exists():
        raise Mistake(f"init_from={path}: there is no such file or folder.")
    raise Mistake(f"init_from={path} has no checkpoint, and no {FOLDER_FILES[0]}; name a file in it.")


def load_initial_weights(model: nn.Module, source: Path, skip: list[str]) -> None:
    """Load a checkpoint's or a file's weights strictly, but for the keys that `skip` names."""
    mesh = next((weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)), None)
    given = decode(read_weights(source, ema=True, mesh=mesh)) if source.is_dir() else read_weight_file(source)
    wanted = model.state_dict(keep_vars=True)
    given = _with_fitting_prefix(given, wanted)
    for pattern in skip:
        if not any(matches(key, pattern) for key in (*given, *wanted)):
            raise Mistake(f"init_skip: {pattern} matches no key of the model or of {source}.")
    skipped = {key for key in (*given, *wanted) if matches_any(key, skip)}
    given = {key: value for key, value in given.items() if key not in skipped}
    loaded = {id(wanted[key]) for key in given if key in wanted}
    # Of weights that are tied, a safetensors file holds only one.
    wanted = {
        key: value for key, value in wanted.items() if key in given or not (key in skipped or id(value) in loaded)
    }
    if misfits := _describe_misfits(given, wanted):
        raise Mistake(
            f"init_from={source} does not fit the model ({misfits}). Name keys to leave out in init_skip=[…]."
        )
    model.load_state_dict({key: shard_like(value, wanted[key]) for key, value in given.items()}, strict=False)
    left_out = comma_list(sorted(skipped)) or "none"
    log.info("Loaded %d tensors from %s; skipped %s.", len(given), address_of(source), left_out)


def _with_fitting_prefix(given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """If no key fits as it is, drop or add the one prefix, such as DDP's `module.`, with which most do."""
    given = {str(key).replace("_orig_mod.", ""): value for key, value in given.items()}  # torch.compile adds this.
    if given.keys() & wanted.keys():
        return given
    renamings = [{key: key.removeprefix(prefix) for key in given} for prefix in _prefixes(given)]
    renamings += [{key: prefix + key for key in given} for prefix in _prefixes(wanted)]
    fits = [len(wanted.keys() & renaming.values()) for renaming in renamings]
    if not any(fits) or fits.count(max(fits)) > 1:  # Of two that fit alike, such as a student and a teacher, take none.
        return given
    renaming = renamings[fits.index(max(fits))]
    log.info("The file's keys have another prefix than the model's: %s is read as %s.", *next(iter(renaming.items())))
    return {renaming[key]: value for key, value in given.items()}


def _prefixes(state: dict[str, Any]) -> set[str]:
    """The first word of each key, and its first two, each with its dot."""
    split_keys = [key.split(".") for key in state]
    return {".".join(words[:length]) + "." for words in split_keys for length in (1, 2) if len(words) > length}


def _describe_misfits(given: dict[str, Any], wanted: dict[str, Any]) -> str:
    mismatched = []
    for key in given:
        if key not in wanted or nn.parameter.is_lazy(wanted[key]):  # A lazy parameter takes the shape it is given.
            continue
        given_shape = tuple(getattr(given[key], "shape", ()))
        wanted_shape = tuple(getattr(wanted[key], "shape", ()))
        if given_shape != wanted_shape:
            mismatched.append(f"{key} {given_shape} for {wanted_shape}")
    misfits = {
        "missing": [key for key in wanted if key not in given],
        "unexpected": [key for key in given if key not in wanted],
        "mismatched": mismatched,
    }
    return "; ".join(f"{kind}: {comma_list(keys)}" for kind, keys in misfits.items() if keys)


def weight_file_in(folder: Path) -> Path | None:
    """The file that holds, or lists, the weights of a Hugging Face folder; None for any other folder."""
    return next((folder / name for name in FOLDER_FILES if fetched(folder / name).is_file()), None)


def read_weight_file(path: Path) -> dict[str, Any]:
    if not fetched(path).is_file():
        raise Mistake(f"init_from={path}: there is no such file or folder.")
    if path.name.endswith(".index.json"):
        return {key: value for part in _parts_of(path) for key, value in read_weight_file(part).items()}
    if path.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise Mistake(f"init_from: {path} is damaged: {one_line(error)}") from error
    return decode(_unwrapped(_load_safely(path), path))


def _parts_of(file: Path) -> list[Path]:
    if not file.name.endswith(".index.json"):
        return [file]
    return [file.with_name(name) for name in sorted(set(read_record(file).get("weight_map", {}).values()))]


def _load_safely(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)  # Files from before torch 1.6 are not, and cannot be mapped.
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # Many scripts save their arguments too.
            return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        holds_objects = is_zip and "Unsupported global" in str(error)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path) if holds_objects else []
        advice = (
            f" It holds {comma_list(unsafe)}; if you trust it, load it and save only the weights." if unsafe else ""
        )
        raise Mistake(f"init_from={path} is not a state dict that torch.load can read safely.{advice}") from error


def _unwrapped(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise Mistake(f"init_from={path} holds a {type(content).__name__}, not a state dict.")
    for key in WRAPPER_KEYS:
        if isinstance(content.get(key), Mapping):
            return _unwrapped(content[key], path)
    return content if isinstance(content, dict) else dict(content)
