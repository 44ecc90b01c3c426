"""Seeds the RNGs that code creates without a seed during a run, as `np.random.default_rng()` and gymnasium do.

Such an RNG would be seeded by the operating system, so that no two runs were alike. Here its seed follows from the
key of the latest `seeding.reseed`, the function that creates it, and how many that function has created since.
"""

import hashlib
import random
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np

from scaffold.base.imports import patched
from scaffold.base.ownership import is_user_code

_SYSTEM_ENTROPY = np.random.bit_generator.randbits  # type: ignore[attr-defined]  # NumPy's only source of seeds
_SEED_PYTHON_RNG = random.Random.seed
# The high bits of each seed that NumPy is given here, by which `was_created_unseeded` knows its RNG.
_MARK = 0x5CAFF01D

_key: tuple[int | str, ...] = ()
_created: Counter[str] = Counter()  # by the name of the creating function
_python_rngs: "weakref.WeakSet[random.Random]" = weakref.WeakSet()


def set_key(key: tuple[int | str, ...]) -> None:
    """Derive the seeds of new RNGs from this key."""
    global _key
    _key = key
    _created.clear()


@contextmanager
def new_rngs_seeded() -> Iterator[None]:
    """Within the block, an RNG of NumPy or `random` that the main thread creates without a seed is given one."""
    with ExitStack() as stack:
        stack.enter_context(patched(np.random.bit_generator, "randbits", _entropy_for_numpy))
        stack.enter_context(patched(random.Random, "seed", _seed_python_rng))
        yield


def was_created_unseeded(rng: Any) -> bool:
    """Return whether an RNG got its first seed from this module."""
    if isinstance(rng, np.random.Generator | np.random.RandomState):
        entropy = getattr(rng._bit_generator.seed_seq, "entropy", None)  # type: ignore[union-attr]
        return isinstance(entropy, int) and entropy >> 96 == _MARK
    return isinstance(rng, random.Random) and rng in _python_rngs


def _entropy_for_numpy(bits: int) -> int:
    seed = _next_seed(sys._getframe(1))
    if seed is None:
        return _SYSTEM_ENTROPY(bits)
    return _MARK << 96 | seed


def _seed_python_rng(self: random.Random, a: Any = None, version: int = 2) -> None:
    if a is None:
        caller = sys._getframe(1)
        while caller.f_globals is vars(random) and caller.f_back:  # `Random.__init__` calls `seed`.
            caller = caller.f_back
        a = _next_seed(caller)
        if a is not None:
            _python_rngs.add(self)
    _SEED_PYTHON_RNG(self, a, version)


def _next_seed(caller: FrameType) -> int | None:
    """Return 96 bits, or None for an RNG that has nothing to do with training, such as the one for temporary names."""
    module = str(caller.f_globals.get("__name__"))
    if module.partition(".")[0] in sys.stdlib_module_names or threading.current_thread() is not threading.main_thread():
        return None
    # A library's own global RNG is for names that must be unique, as those of Hugging Face's cache files.
    if caller.f_code.co_name == "<module>" and not is_user_code(module):
        return None
    creator = caller.f_code.co_qualname
    _created[creator] += 1
    digest = hashlib.blake2s(repr((_key, creator, _created[creator])).encode(), digest_size=12).digest()
    return int.from_bytes(digest)
