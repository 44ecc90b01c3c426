"""Implements `init_from`, which loads a model's first weights from a checkpoint, a file or a Hugging Face folder.

Files are memory-mapped, so only the tensors that are used, and under FSDP only this rank's shards, are ever read.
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
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from scaffold.base.formats import read_record
from scaffold.base.patterns import matches, matches_any
from scaffold.base.remote import Location
from scaffold.checkpoint.format import SHARDS, TRAINING, part_keys, read_part_weights, read_weights
from scaffold.distributed.collectives import broadcast_object, shard_like
from scaffold.errors import Mistake, comma_list, one_line
from scaffold.folder.checkpoints import MANIFEST, checksum, read_checksums
from scaffold.folder.download import fetch_checkpoint, fetch_weights
from scaffold.folder.folder import RunFolder, open_run
from scaffold.state.encoding import decode
from scaffold.state.hashing import hash_of
from scaffold.state.packed_weights import load_weights, scale_keys

log = logging.getLogger(__name__)
INDEX_SUFFIX = ".index.json"  # Such a file lists the files that the weights are split into.
# A Hugging Face, timm or diffusers folder keeps its weights under one of these names.
FOLDER_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
# Other training scripts nest the state dict under one of these keys.
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")


@contextmanager
def open_weights(address: str) -> Iterator[Location]:
    """Yield the weight file or checkpoint at a path or URL. A run stands for its best checkpoint.

    Every rank must call this.
    """
    with open_run(address) as location:
        path = _find_weights(location)
        name = broadcast_object(path.name)  # A live run's best checkpoint may change between two ranks' lookups.
        yield Location(path.with_name(name), location.download)


def _find_weights(location: Location) -> Path:
    path = location.path
    # Resolve `best` and `latest` through the run, because those links may be text files, or absent from a mirror.
    for checkpoint in (path, path.parent):
        run = RunFolder.of_checkpoint(checkpoint)
        if run:
            path = run.checkpoint(checkpoint.name) / path.relative_to(checkpoint)

    folder = RunFolder(path)
    if folder.checkpoints.steps() or folder.holds_run():
        return folder.checkpoint()
    location.fetch(path, path / MANIFEST)
    if path.is_file() or (path / MANIFEST).exists():
        return path
    for name in FOLDER_FILES:
        location.fetch(path / name)
        if (path / name).is_file():
            return path / name

    if folder.holds_sweep():
        raise Mistake(f"init_from={path} is a sweep; name one of its jobs.")
    if not path.exists():
        raise Mistake(f"init_from={path}: there is no such file or folder.")
    raise Mistake(f"init_from={path} has no checkpoint, and no {FOLDER_FILES[0]}; name a file in it.")


def hash_of_weights(source: Location) -> str:
    """Return a hash that identifies the weights from `open_weights`, wherever they are stored."""
    if not source.path.is_dir():
        files = _fetch_weight_files(source)
        return hash_of([checksum(file) for file in files])
    source.fetch(source.path / MANIFEST)
    checksums = read_checksums(source.path)
    prefixes: tuple[str, ...] = ("model", "ema", "frozen")
    if any(name.startswith(SHARDS) for name in checksums):  # A sharded checkpoint gets its `model.pt` later, or never.
        prefixes = ("shards/__",)
    return hash_of([checksums[name] for name in sorted(checksums) if name.startswith(prefixes)])


def load_initial_weights(model: nn.Module, source: Location, skip: list[str]) -> None:
    """Load the weights from `open_weights` into a model. Every key must fit, unless a pattern in `skip` matches it."""
    model_state = model.state_dict(keep_vars=True)
    given = _with_fitting_prefix(_read_source(source, _mesh_of(model)), model_state)
    for pattern in skip:
        is_used = any(matches(key, pattern) for key in [*given, *model_state])
        if not is_used and not any(matches(key, pattern) for key in _keys_of_other_modules(source)):
            raise Mistake(f"init_skip: {pattern} matches no key of the model or of {source.address}.")
    _load_module(model, "the model", "", given, source, skip)


def load_other_trained_modules(modules: dict[str, nn.Module], source: Location, skip: list[str]) -> None:
    """Load the task's further trained modules, such as a critic, if the weights are a checkpoint that has them.

    A module that nothing trains, such as a teacher, stays as the task's constructor has made it.
    """
    for name, module in modules.items():
        given = _read_module(source, name, _mesh_of(module))
        if given is None:
            log.info("%s has no weights for the task's %s, which stays as it was built.", source.address, name)
        else:
            _load_module(module, f"the task's {name}", f"{name}.", given, source, skip)


def _read_module(source: Location, name: str, mesh: DeviceMesh | None) -> dict[str, Any] | None:
    if not source.path.is_dir():
        return None
    fetch_checkpoint(source, source.path)
    return decode(read_part_weights(source.path, name, mesh))


def _keys_of_other_modules(source: Location) -> list[str]:
    if not source.path.is_dir():
        return []
    fetch_checkpoint(source, source.path, [TRAINING])
    return part_keys(source.path)


def _load_module(
    model: nn.Module, title: str, prefix: str, given: dict[str, Any], source: Location, skip: list[str]
) -> None:
    """Load a state dict into one module. The patterns in `skip` see each of its keys with `prefix` before it."""
    model_state = model.state_dict(keep_vars=True)
    all_keys = [*given, *model_state]
    skipped = {key for key in all_keys if matches_any(prefix + key, skip)}
    given = {key: value for key, value in given.items() if key not in skipped}

    loaded_ids = {id(model_state[key]) for key in given.keys() & model_state.keys()}
    expected = {}
    for key, value in model_state.items():
        # A safetensors file holds tied weights under only one of their keys, so the other keys may be absent.
        may_be_absent = key in skipped or id(value) in loaded_ids
        if key in given or not may_be_absent:
            expected[key] = value
    for keys in scale_keys(model).values():  # One of these holds text, whose length varies.
        expected.update({key: given[key] for key in keys if key in given})
    mismatches = _describe_mismatches(given, expected)
    if mismatches:
        raise Mistake(
            f"init_from={source.address} does not fit {title} ({mismatches}). "
            f"Name keys to leave out in init_skip=[{prefix}…]."
        )

    sharded = {key: shard_like(value, expected[key]) for key, value in given.items()}
    load_weights(model, sharded, strict=False)
    skipped_names = comma_list(sorted(skipped)) or "none"
    log.info("Loaded %d tensors of %s from %s; skipped %s.", len(given), title, source.address, skipped_names)


def _mesh_of(model: nn.Module) -> DeviceMesh | None:
    """Return the device mesh of a model under FSDP, or None if the model is not sharded."""
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            return parameter.device_mesh
    return None


def _with_fitting_prefix(given: dict[str, Any], model_state: dict[str, Any]) -> dict[str, Any]:
    """If no key matches the model's, remove or add the one prefix, such as DDP's `module.`, with which most match."""
    given = {str(key).replace("_orig_mod.", ""): value for key, value in given.items()}  # torch.compile adds this.
    if given.keys() & model_state.keys():
        return given
    renamings = []
    for prefix in _prefixes(given):
        renamings.append({key: key.removeprefix(prefix) for key in given})
    for prefix in _prefixes(model_state):
        renamings.append({key: prefix + key for key in given})

    match_counts = [len(model_state.keys() & renaming.values()) for renaming in renamings]
    most_matches = max(match_counts, default=0)
    is_ambiguous = match_counts.count(most_matches) > 1  # as in a file that holds both a student and a teacher
    if most_matches == 0 or is_ambiguous:
        return given
    renaming = renamings[match_counts.index(most_matches)]
    first_key = next(iter(given))
    log.info("The file's keys have another prefix than the model's: %s is read as %s.", first_key, renaming[first_key])
    return {renaming[key]: value for key, value in given.items()}


def _prefixes(state: dict[str, Any]) -> set[str]:
    """Return the prefixes of one and of two words, such as `net.` and `net.encoder.`, that the keys have."""
    prefixes = set()
    for key in state:
        words = key.split(".")
        for length in (1, 2):
            if len(words) > length:
                prefixes.add(".".join(words[:length]) + ".")
    return prefixes


def _describe_mismatches(given: dict[str, Any], expected: dict[str, Any]) -> str:
    """List the missing keys, the unexpected keys and the wrong shapes. Return "" if there are none."""
    wrong_shapes = []
    for key in given:
        if key not in expected or nn.parameter.is_lazy(expected[key]):  # A lazy parameter takes any shape.
            continue
        given_shape = tuple(getattr(given[key], "shape", ()))
        expected_shape = tuple(getattr(expected[key], "shape", ()))
        if given_shape != expected_shape:
            wrong_shapes.append(f"{key} {given_shape} for {expected_shape}")
    keys_by_problem = {
        "missing": [key for key in expected if key not in given],
        "unexpected": [key for key in given if key not in expected],
        "mismatched": wrong_shapes,
    }
    descriptions = []
    for problem, keys in keys_by_problem.items():
        if keys:
            descriptions.append(f"{problem}: {comma_list(keys)}")
    return "; ".join(descriptions)


def _read_source(source: Location, mesh: DeviceMesh | None) -> dict[str, Any]:
    """Return the state dict in a checkpoint, preferring the EMA's, or in a file. Download it first if need be."""
    if source.path.is_dir():
        fetch_weights(source, source.path, ema=True)
        return decode(read_weights(source.path, ema=True, mesh=mesh))
    files = _fetch_weight_files(source)
    if len(files) == 1:
        return _read_weight_file(files[0])
    state: dict[str, Any] = {}
    for file in files:
        state |= _read_weight_file(file)
    return state


def _fetch_weight_files(source: Location) -> list[Path]:
    """Return the weight file itself or, for an index, the files that it lists. Download them first if need be."""
    source.fetch(source.path)
    if not source.path.name.endswith(INDEX_SUFFIX):
        return [source.path]
    file_by_key = read_record(source.path).get("weight_map", {})
    names = sorted(set(file_by_key.values()))
    files = [source.path.with_name(name) for name in names]
    source.fetch(*files)
    return files


def _read_weight_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Mistake(f"init_from={path}: there is no such file or folder.")
    if path.suffix.lower() != ".safetensors":
        content = _load_safely(path)
        return decode(_unwrap_state_dict(content, path))
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise Mistake(f"init_from: {path} is damaged: {one_line(error)}") from error


def _load_safely(path: Path) -> Any:
    """Call `torch.load` without running any pickled code."""
    is_zip = zipfile.is_zipfile(path)  # Files from before torch 1.6 are not zip files, and cannot be memory-mapped.
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # Many scripts save their arguments too.
            return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        message = f"init_from={path} is not a state dict that torch.load can read safely."
        if is_zip and "Unsupported global" in str(error):
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if unsafe:
                message += f" It holds {comma_list(unsafe)}; if you trust it, load it and save only the weights."
        raise Mistake(message) from error


def _unwrap_state_dict(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise Mistake(f"init_from={path} holds a {type(content).__name__}, not a state dict.")
    for key in WRAPPER_KEYS:
        if isinstance(content.get(key), Mapping):
            return _unwrap_state_dict(content[key], path)
    if isinstance(content, dict):
        return content
    return dict(content)
