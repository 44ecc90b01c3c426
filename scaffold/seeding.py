"""Seed the RNGs of torch, NumPy and `random`, and select deterministic kernels."""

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
from scaffold.base.unseeded import set_key

# Every step derives seeds, so these are made once.
_EMPTY_HASH = hashlib.blake2s(digest_size=16)
_FOUR_SEEDS = struct.Struct("<4I")


def set_random_seed(seed: int | None = None, deterministic: bool = False) -> int:
    """Seed the global RNGs of torch, NumPy and `random`, and return the seed.

    If `seed` is None or negative, a random one is used. `deterministic=True` also selects deterministic kernels.
    """
    if seed is None or seed < 0:
        seed = draw_seed()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if deterministic:
        set_determinism("repeatable")
    return seed


def draw_seed() -> int:
    """Return a new seed from the operating system's source of randomness."""
    return secrets.randbits(31)


def set_determinism(mode: str) -> None:
    """Choose which kernels torch may use.

    "fast" allows any kernel. "repeatable" and "exact" select deterministic kernels. An operation that has none logs
    a warning under "repeatable", and raises an error under "exact".
    """
    deterministic = mode != "fast"
    warn_only = mode == "repeatable"
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic
    if warn_only and torch.version.cuda:
        # Attention has deterministic kernels, but torch selects them only when `warn_only` is off.
        torch.backends.cuda.enable_cudnn_sdp(False)
        make_strictly_deterministic("_scaled_dot_product_flash_attention_backward", "CUDA")
        make_strictly_deterministic("_scaled_dot_product_efficient_attention_backward", "CUDA")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def derive(*key: int | str) -> tuple[int, ...]:
    """Hash a key such as (seed, purpose, step) into four independent 32-bit seeds."""
    key_hash = _EMPTY_HASH.copy()
    key_hash.update(repr(key).encode())
    return _FOUR_SEEDS.unpack(key_hash.digest())


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seed the global CPU RNGs and the RNG of `device` from a key such as (seed, purpose, step).

    `device` defaults to the GPU that this process uses, if any. The call is cheap enough for every micro-batch.
    """
    # All three CPU RNGs are Mersenne Twisters, so one seed for all of them would correlate their random numbers.
    torch_seed, numpy_seed, python_seed, device_seed = derive(*key)
    torch.default_generator.manual_seed(torch_seed)  # torch.manual_seed takes 100 times as long.
    np.random.seed(numpy_seed)
    random.seed(python_seed)
    set_key(key)
    device_type = _gpu_type_in_use() if device is None else device.type
    if device_type not in (None, "cpu"):
        torch.get_device_module(device_type).manual_seed(device_seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Restore the global RNGs after the block, so that it does not change the caller's random numbers."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpu_type = _gpu_type_in_use()
    if gpu_type:
        gpu = torch.get_device_module(gpu_type)
        gpu_state = gpu.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if gpu_type:
                gpu.set_rng_state(gpu_state)


def _gpu_type_in_use() -> str | None:
    """Return "cuda", "mps" or None. This must not initialize CUDA, which a forked DataLoader worker cannot use."""
    if torch.cuda.is_initialized():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return None
