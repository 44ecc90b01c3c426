"""`scaffold new`: a small project that depends on this library. Its files are in starter/."""

import argparse
import importlib.metadata
import importlib.util
import keyword
import re

from scaffold.base.remote import local_path
from scaffold.env import TEMPLATE, git
from scaffold.errors import Mistake
from scaffold.records.library import requirement

PLACEHOLDER = "my_project"  # the package's name in starter/
PINNED = ("torch", "numpy", "hydra-core", "omegaconf")  # A run's bits, or the meaning of its config, rest on these.


def main(arguments: list[str]) -> int:
    """Make a project with a loop, a config, and one model, dataset and task to edit."""
    parser = argparse.ArgumentParser("scaffold new", description=main.__doc__)
    parser.add_argument("folder")
    folder = local_path(parser.parse_args(arguments).folder, "FOLDER")
    if folder.exists() and {path.name for path in folder.iterdir()} - {".git", ".venv"}:
        raise Mistake(f"{folder} is not empty; name a new folder.")
    package = re.sub(r"[^a-z0-9]+", "_", folder.resolve().name.lower()).strip("_")
    is_taken = package in ("train", "conf", "tests", "data", "outputs") or keyword.iskeyword(package)
    if not package.isidentifier() or is_taken or getattr(importlib.util.find_spec(package), "origin", None):
        package = f"project_{package}".rstrip("_")

    for name, text in _files().items():
        path = folder / name.replace(PLACEHOLDER, package)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace(PLACEHOLDER, package).replace("REQUIREMENT", requirement()), encoding="utf-8")
    if git(folder, "rev-parse") is None:  # A run records its code through git.
        git(folder, "init")
    print(f"Made {folder}, which depends on {requirement()}\nIn it, run `make train` and `make test`.")
    if "file://" in requirement():
        print("That address works only on this machine. Before you share the project, change it in pyproject.toml.")
    if (TEMPLATE / ".git").exists() and git(TEMPLATE, "status", "--porcelain", "--", "scaffold", "conf"):
        print(f"The project does not get the changes in {TEMPLATE} that are not committed.")
    return 0


def _files() -> dict[str, str]:
    starter = TEMPLATE / "starter"
    paths = [path for path in starter.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    files = {path.relative_to(starter).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    files["train.py"] = (TEMPLATE / "train.py").read_text(encoding="utf-8")
    config = (TEMPLATE / "conf/config.yaml").read_text(encoding="utf-8-sig")
    files["conf/config.yaml"] = re.sub(
        r"(?m)^  - (task|model|data): \S+ *", lambda match: f"  - {match[1]}: default ".ljust(len(match[0])), config
    )
    versions = {name: importlib.metadata.version(name).partition("+")[0] for name in PINNED}
    return files | {"constraints.txt": "".join(f"{name}=={version}\n" for name, version in versions.items())}
