"""Describe the machine, the packages and the project that a run uses, without recording any secret."""

import functools
import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from scaffold.base.secrecy import masked_arguments

_PACKAGE = Path(__file__).resolve().parent
# This folder holds the library's own train.py and conf/. They are inside an installed package, and beside a cloned one.
TEMPLATE = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent

# `collect_env` shows these variables. They are listed by exact name, because a pattern such as SLURM_* would also
# match access tokens.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ATEN_CPU_CAPABILITY",
    "PYTHONHASHSEED",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_SOCKET_IFNAME",
    "GLOO_SOCKET_IFNAME",
    "RANK",
    "WORLD_SIZE",
    "SLURM_JOB_ID",
    "SLURM_JOB_NODELIST",
    "SLURM_RESTART_COUNT",
)


def collect_env() -> str:
    """Return a text table of the platform, the libraries, the hardware, the command and the git commit."""
    facts = {
        "Host": platform.node(),
        "Platform": platform.platform(),
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "PyTorch": torch.__version__,
        # These versions come from package metadata, so an install that is too broken to import is still listed.
        "TorchVision": packages().get("torchvision"),
        "OpenCV": _opencv_version(),
        "CUDA available": torch.cuda.is_available(),
        "CUDA": torch.version.cuda,
        **_gpu_facts(),
        "CPU": f"{_cpu_model()} ({os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()})",
        "Threads": torch.get_num_threads(),
        "Command": _command_without_secrets(),
        "Commit": head_commit(source_folder()) or "none: not in a git commit",
    }
    for name in VARIABLES:
        facts[name] = os.environ.get(name)
    rows = [(name, value) for name, value in facts.items() if value is not None]
    return tabulate(rows, disable_numparse=True)


@functools.cache
def packages() -> dict[str, str]:
    """Return the version of each installed package, by lower-case name. The first call's result is cached."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # `distribution.metadata` would parse each package's whole README, which delays every launch.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or distribution.read_text("")
        name, version = (re.search(rf"^{field}: *(\S+)", text or "", re.MULTILINE) for field in ("Name", "Version"))
        if name and version:  # An interrupted install can leave a folder without them.
            # If a package is installed twice, Python imports the first one on the path.
            versions.setdefault(name[1].lower(), version[1])
    return dict(sorted(versions.items()))


def project_folder() -> Path:
    """Return the folder that holds the `train.py` and `conf/` to use.

    A project made by `scaffold new` has `[tool.scaffold]` in its pyproject.toml. If the running script or the working
    directory is inside such a project, return that project. If not, return the library's own template folder.
    """
    candidates = [Path.cwd(), *Path.cwd().parents]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script:
        candidates = [*Path(script).resolve().parents, *candidates]
    for folder in candidates:
        if _is_scaffold_project(folder):
            return folder
    return TEMPLATE


def source_folder() -> Path:
    """Return the folder with the user's code: the project, or the working directory if there is no project."""
    project = project_folder()
    if (project / "pyproject.toml").exists():
        return project
    return Path.cwd()


def git(folder: Path, *arguments: str) -> str | None:
    """Run git in `folder` and return its output unchanged. Return None if git fails or is not installed."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        # A new session keeps git from receiving the signal that asks a run to save and stop.
        process = subprocess.run(command, capture_output=True, check=True, start_new_session=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return process.stdout.decode(errors="surrogateescape")


def head_commit(folder: Path) -> str | None:
    """Return the hash of the commit that is checked out in `folder`, or None if there is none."""
    output = git(folder, "rev-parse", "--verify", "HEAD")
    if not output:
        return None
    return output.strip()


def without_credentials(text: str) -> str:
    """Remove the user name, the password and the query string from every URL in `text`."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^?\s]*)\S*", r"\1\2", text)


def _is_scaffold_project(folder: Path) -> bool:
    try:
        return b"[tool.scaffold]" in (folder / "pyproject.toml").read_bytes()
    except OSError:
        return False


def _command_without_secrets() -> str:
    return shlex.join(masked_arguments([without_credentials(word) for word in sys.orig_argv]))


def _opencv_version() -> str | None:
    """Return OpenCV's version. It is distributed under several names, such as opencv-python-headless."""
    for name, version in packages().items():
        if name.startswith("opencv"):
            return version
    return None


def _gpu_facts() -> dict[str, object]:
    """Return the cuDNN version, and one row for each GPU model, such as {"GPU 0,1": "NVIDIA H100"}."""
    if not torch.cuda.is_available():
        return {}
    indices_by_model = defaultdict(list)
    for index in range(torch.cuda.device_count()):
        model = torch.cuda.get_device_name(index)
        indices_by_model[model].append(str(index))
    facts: dict[str, object] = {"cuDNN": torch.backends.cudnn.version()}
    for model, indices in indices_by_model.items():
        facts["GPU " + ",".join(indices)] = model
    return facts


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            return match[1]
    return platform.processor() or platform.machine()
