"""Tells the user's code from this library's code and from other libraries.

Only in the user's code does the library follow class variables, closures and global variables, to find RNGs and state.
"""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scaffold.base.imports import is_installed

THIS_LIBRARY = __name__.partition(".")[0]
EXAMPLE_FOLDERS = ("tasks", "models", "datasets")  # These lie inside the library, but belong to the user.
# This lists the packages that the config's `_target_`s name. It is an environment variable so that spawned loader
# workers inherit it.
TARGET_PACKAGES_VARIABLE = "SCAFFOLD_TARGET_PACKAGES"
NEVER_USER_CODE = frozenset({"torch", "numpy"})  # even if they are built from source, and so are not installed
# A `_target_` in one of these does not make the installed package the user's. They are large, so following their
# globals would be slow, and their class variables hold registries and caches, which do not belong in a checkpoint.
KNOWN_LIBRARIES = frozenset(
    """
    accelerate albumentations bitsandbytes datasets diffusers gymnasium huggingface_hub hydra kornia lightning mlflow
    monai omegaconf pandas peft PIL pytorch_lightning schedulefree scipy sentence_transformers sklearn
    stable_baselines3 tensordict timm tokenizers torch_geometric torchao torchaudio torchdata torchmetrics torchrl
    torchvision transformers trl wandb webdataset
    """.split()  # noqa: SIM905
)


@functools.cache
def is_user_code(module: str | None) -> bool:
    """Return whether the module with this name is the user's.

    A module is the user's if it is not installed, or if a `_target_` of the config names its package.
    """
    if module == "__main__":  # A notebook has no file.
        return not is_installed(_file_of(module))
    package = str(module).partition(".")[0]
    if package == THIS_LIBRARY:
        return not is_library_core(str(module))
    if package in NEVER_USER_CODE:
        return False
    if package in _target_packages():
        return True
    file = _file_of(str(module))
    return bool(file) and not is_installed(file)


def is_library_core(module: str) -> bool:
    """Return whether the module is a part of this library, other than the examples that users edit."""
    package, _, rest = module.partition(".")
    folder = rest.partition(".")[0]
    return package == THIS_LIBRARY and folder not in EXAMPLE_FOLDERS


@contextmanager
def targets_as_user_code(config: dict[str, Any]) -> Iterator[None]:
    """Within the block, count the package of each `_target_` in a config as the user's, even if it is installed.

    Pass the config as plain dicts and lists. Python, torch, NumPy and the `KNOWN_LIBRARIES` are exempt.
    """
    named = {target.partition(".")[0] for target in _targets_in(config)}
    before = _target_packages()
    _set_target_packages(before | (named - KNOWN_LIBRARIES - sys.stdlib_module_names))
    try:
        yield
    finally:
        _set_target_packages(before)


def _targets_in(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield node["_target_"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _targets_in(child)


def _target_packages() -> set[str]:
    return set(os.environ.get(TARGET_PACKAGES_VARIABLE, "").split())


def _set_target_packages(packages: set[str]) -> None:
    if packages:
        os.environ[TARGET_PACKAGES_VARIABLE] = " ".join(sorted(packages))
    else:
        os.environ.pop(TARGET_PACKAGES_VARIABLE, None)
    is_user_code.cache_clear()


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""
