"""A simulated GPU for a CPU-only torch: tensors really are on `cuda:N` or `mps:0`, in the host's memory.

    python -m tests.pretend_gpu cuda:2 python train.py distributed.nproc=2      # or mps:1

torch's own, and so real: the errors for mixed devices and `.numpy()`, the device's autocast lists, GradScaler, the
autograd device threads, the DataLoader's pinning thread, FSDP2, DTensor and distributed checkpoints.

Imitated: a generator for each device, which starts unseeded; a current device for each thread; pinned memory; peak
memory; `set_sync_debug_mode`; fused Adam's check of layouts; a fork that spoils CUDA; NCCL, which is gloo but refuses
another GPU's tensors. On MPS, float64 is an error, and so are the two things that torch gets wrong there in silence:
BatchNorm's backward on input that is not contiguous, and a non-blocking copy from the host.

Not shown: races between streams, since each kernel ends before its call returns; real kernels' rounding, bugs and
nondeterminism; real NCCL and its hangs; cuDNN, fused attention, Triton, SyncBatchNorm, sparse tensors,
CUDA_VISIBLE_DEVICES; and speed.

`native/` is the backend that torch's C++ sees, and `backend.py` is `torch.cuda` or `torch.mps`. `site/` has each
process load both before torch. A PrivateUse1 device would be simpler, but would skip each branch on `device.type`.
"""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCH = "2.13"  # It rests on torch's C++ internals.


def why_unavailable():
    """The reason why it cannot be built here, or None."""
    version = importlib.metadata.version("torch")
    if not version.startswith(f"{TORCH}.") or not (_torch_folder() / "lib/libtorch_cpu.so").exists():
        return f"the simulated GPU needs torch {TORCH} on Linux, and this is {version}"
    if (_torch_folder() / "lib/libtorch_cuda.so").exists():
        return "the simulated GPU needs a CPU build of torch"
    return None if shutil.which("g++") else "the simulated GPU needs g++"


def build(folder):
    """Compile the backend into a folder, and return the library's path."""
    library, torch = Path(folder, "pretend_gpu.so"), _torch_folder()
    compiler = "g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{torch}/include"
    linked = f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"
    subprocess.run([*compiler, HERE / "native/exports.cpp", "-o", library, *linked], check=True)
    return library


def environment(library, kind, count):
    """The variables that give a new Python process, and its children, `count` devices of a kind."""
    paths = [HERE / "site", HERE.parents[1], os.environ.get("PYTHONPATH")]
    return {
        "PRETEND": kind,
        "PRETEND_GPUS": str(count),
        "PRETEND_LIBRARY": str(library),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
    }


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent
