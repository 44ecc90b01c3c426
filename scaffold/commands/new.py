"""`scaffold new` makes a small project that depends on this library. The project's files come from starter/."""

import argparse
import importlib.metadata
import importlib.util
import keyword
import re
from pathlib import Path

from scaffold.base.remote import local_path
from scaffold.env import TEMPLATE, git
from scaffold.errors import Mistake
from scaffold.records.library import requirement

PLACEHOLDER = "my_project"  # the package's name in starter/
RESERVED_NAMES = ("train", "conf", "tests", "data", "outputs")  # A project uses these for its own files and folders.
# A run's exact results, or the meaning of its config, depend on the versions of these packages.
PINNED = ("torch", "numpy", "hydra-core", "omegaconf")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold new", description=main.__doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder, after which the package is named")
    return parser


def main(arguments: list[str]) -> int:
    """Make a project with a training loop, a config, and one model, dataset and task to edit."""
    args = make_parser().parse_args(arguments)
    folder = local_path(args.folder, "FOLDER")
    if not _is_empty(folder):
        raise Mistake(f"{folder} is not empty; name a new folder.")

    package = _package_name(folder)
    for name, text in _project_files().items():
        path = folder / name.replace(PLACEHOLDER, package)
        text = text.replace(PLACEHOLDER, package)
        text = text.replace("REQUIREMENT", requirement())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    is_in_repository = git(folder, "rev-parse") is not None
    if not is_in_repository:
        git(folder, "init")  # A run records its code through git.

    print(f"Made {folder}, which depends on {requirement()}\nIn it, run `make train` and `make test`.")
    if "file://" in requirement():
        print("That address works only on this machine. Before you share the project, change it in pyproject.toml.")
    if (TEMPLATE / ".git").exists() and git(TEMPLATE, "status", "--porcelain", "--", "scaffold", "conf"):
        print(f"The project does not get the changes in {TEMPLATE} that are not committed.")
    return 0


def _is_empty(folder: Path) -> bool:
    """Return whether the folder is missing, or holds nothing but a git repository and a virtual environment."""
    if not folder.exists():
        return True
    return all(path.name in (".git", ".venv") for path in folder.iterdir())


def _package_name(folder: Path) -> str:
    """Return a name for the project's Python package that can be imported, and that hides no other module."""
    name = re.sub(r"[^a-z0-9]+", "_", folder.resolve().name.lower())
    name = name.strip("_")
    if _is_available(name):
        return name
    return f"project_{name}".rstrip("_")


def _is_available(name: str) -> bool:
    if not name.isidentifier() or keyword.iskeyword(name) or name in RESERVED_NAMES:
        return False
    if name == PLACEHOLDER:  # A clone has a package of this name too, but the new project does not depend on it.
        return True
    spec = importlib.util.find_spec(name)
    # Any plain folder, such as the new project's own, is found as a namespace package, which has no origin.
    return spec is None or not spec.origin


def _project_files() -> dict[str, str]:
    """Return the text of each file of a new project, by its relative path. The placeholders are still in both."""
    starter = TEMPLATE / "starter"
    files = {}
    for path in starter.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            name = path.relative_to(starter).as_posix()
            files[name] = path.read_text(encoding="utf-8")
    files["train.py"] = (TEMPLATE / "train.py").read_text(encoding="utf-8")
    files["conf/config.yaml"] = _project_config()
    files["constraints.txt"] = _constraints()
    return files


def _project_config() -> str:
    """Return the library's config.yaml, changed to use the new project's own task, model and data."""

    def choose_default(match: re.Match[str]) -> str:
        line = f"  - {match['group']}: default "
        return line.ljust(len(match[0]))  # The padding keeps the comment after it aligned.

    config = (TEMPLATE / "conf/config.yaml").read_text(encoding="utf-8-sig")
    return re.sub(r"(?m)^  - (?P<group>task|model|data): \S+ *", choose_default, config)


def _constraints() -> str:
    text = ""
    for name in PINNED:
        version = importlib.metadata.version(name)
        public_version = version.partition("+")[0]  # Drop a build's suffix, such as +cpu.
        text += f"{name}=={public_version}\n"
    return text
