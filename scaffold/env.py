"""What a run ran on. Nothing here records a secret."""

import functools
import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from scaffold.base.secrecy import masked

_PACKAGE = Path(__file__).resolve().parent
TEMPLATE = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent  # has the library's own train.py and conf/
# Exact names only: a pattern such as SLURM_* would also match tokens.
VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUBLAS_WORKSPACE_CONFIG", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ATEN_CPU_CAPABILITY", "PYTHONHASHSEED"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"),
    *("RANK", "WORLD_SIZE", "SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_RESTART_COUNT"),
)


def collect_env() -> str:
    """A table of the platform, the libraries, the hardware, the command and the commit."""
    installed = packages()
    rows = {
        "Host": platform.node(),
        "Platform": platform.platform(),
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "PyTorch": torch.__version__,
        # Versions come from package metadata, so an install too broken to import is still listed.
        "TorchVision": installed.get("torchvision"),
        "OpenCV": next((version for name, version in installed.items() if name.startswith("opencv")), None),
        "CUDA available": torch.cuda.is_available(),
        "CUDA": torch.version.cuda,
        **_gpus(),
        "CPU": f"{_cpu()} ({os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()})",
        "Threads": torch.get_num_threads(),
        "Command": shlex.join(masked(without_credentials(word)) for word in sys.orig_argv),
        "Commit": (git(source_folder(), "rev-parse", "HEAD") or "none: not in a git commit").strip(),
        **{name: os.environ.get(name) for name in VARIABLES},
    }
    return tabulate([row for row in rows.items() if row[1] is not None], disable_numparse=True)


@functools.cache
def packages() -> dict[str, str]:
    """The version of each installed distribution, as it was when first asked."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # `distribution.metadata` would parse each package's whole description too, which slows every launch.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        name = re.search(r"^Name: *(\S+)", text, re.MULTILINE)
        version = re.search(r"^Version: *(\S+)", text, re.MULTILINE)
        if name and version:
            versions.setdefault(name[1].lower(), version[1])  # The first on the path is imported.
    return dict(sorted(versions.items()))


def project_folder() -> Path:
    """Where `train.py` and `conf/` are: in a project from `scaffold new`, beside the package, or else inside it.

    Such a project has `[tool.scaffold]` in its pyproject.toml, and holds the script or the working directory.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    for folder in [*(Path(script).resolve().parents if script else ()), Path.cwd(), *Path.cwd().parents]:
        with suppress(OSError):
            if b"[tool.scaffold]" in (folder / "pyproject.toml").read_bytes():
                return folder
    return TEMPLATE


def source_folder() -> Path:
    """Where the user's code is: the project or, for an installed package, the working directory."""
    return project_folder() if (project_folder() / "pyproject.toml").exists() else Path.cwd()


def git(folder: Path, *arguments: str) -> str | None:
    """Git's output, byte for byte, or None if it fails or is not installed."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:  # In a session of its own, git does not get the signal that asks a run to save and stop.
        done = subprocess.run(command, capture_output=True, check=True, start_new_session=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.decode(errors="surrogateescape")


def without_credentials(text: str) -> str:
    """Strip the user, the password and the query from every URL in `text`."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^?\s]*)\S*", r"\1\2", text)


def _gpus() -> dict[str, object]:
    if not torch.cuda.is_available():
        return {}
    models = defaultdict(list)
    for index in range(torch.cuda.device_count()):
        models[torch.cuda.get_device_name(index)].append(str(index))
    gpus = {f"GPU {','.join(indices)}": model for model, indices in models.items()}
    return {"cuDNN": torch.backends.cudnn.version(), **gpus}


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
