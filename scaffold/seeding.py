"""Seeds for torch, NumPy and `random`, and the switches that make kernels deterministic."""

import hashlib
import os
import random
import secrets
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from scaffold.base.torch_adapter import make_strictly_deterministic


def set_random_seed(seed: int | None = None, deterministic: bool = False) -> int:
    """Seed every generator and return the seed. None or a negative seed draws one."""
    if seed is None or seed < 0:
        seed = draw_seed()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if deterministic:
        set_determinism("repeatable")
    return seed


def draw_seed() -> int:
    """A new seed from the system's randomness."""
    return secrets.randbits(31)


def set_determinism(mode: str) -> None:
    """`fast` allows any kernel. An op with no deterministic one warns if `repeatable`, fails if `exact`."""
    if mode != "fast":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(mode != "fast", warn_only=mode == "repeatable")
    torch.backends.cudnn.deterministic = mode != "fast"
    torch.backends.cudnn.benchmark = mode == "fast"
    if mode == "repeatable" and torch.version.cuda:
        # Attention has deterministic kernels, but torch takes them only where it would otherwise fail.
        torch.backends.cuda.enable_cudnn_sdp(False)
        make_strictly_deterministic("_scaled_dot_product_flash_attention_backward", "CUDA")
        make_strictly_deterministic("_scaled_dot_product_efficient_attention_backward", "CUDA")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def derive(*key: int | str) -> tuple[int, ...]:
    """Four independent 32-bit numbers that follow from a key such as (seed, purpose, step)."""
    return struct.unpack("<4I", hashlib.blake2s(repr(key).encode(), digest_size=16).digest())


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seed the CPU's generators from a key, and `device`'s: by default, that of the GPU which this process uses.

    It is cheap enough for every micro-batch.
    """
    # All three CPU generators are Mersenne Twisters: one seed for all would correlate their draws.
    for_torch, for_numpy, for_python, for_device = derive(*key)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed takes 100 times as long
    np.random.seed(for_numpy)
    random.seed(for_python)
    kind = _gpu_in_use() if device is None else device.type
    if kind not in (None, "cpu"):
        torch.get_device_module(kind).manual_seed(for_device)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the generators back afterwards, so that a caller's own draws are not disturbed."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    kind = _gpu_in_use()
    gpu_state = torch.get_device_module(kind).get_rng_state() if kind else None
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if kind:
                torch.get_device_module(kind).set_rng_state(gpu_state)


def _gpu_in_use() -> str | None:
    """The type of this process's GPU. A forked loader worker has no CUDA, and must not be made to start it."""
    if torch.cuda.is_initialized():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None
