"""Which process this is, and how processes take turns."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch.distributed as dist

F = TypeVar("F", bound=Callable[..., Any])


def has_group() -> bool:
    """Whether a process group exists."""
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's number, from 0; also 0 with no process group."""
    return dist.get_rank() if has_group() else 0


def world_size() -> int:
    """The number of processes; 1 with no process group."""
    return dist.get_world_size() if has_group() else 1


def is_main() -> bool:
    """Whether this is rank 0."""
    return rank() == 0


def barrier() -> None:
    """Wait until every rank has called it."""
    if world_size() > 1:
        dist.barrier()


def main_only(target: F) -> F:
    """Make a function, or each public method of a class, do nothing and return None off rank 0."""
    if inspect.isclass(target):
        for name in dir(target):
            member = inspect.getattr_static(target, name)
            if name.startswith("_"):
                continue
            if isinstance(member, staticmethod | classmethod):
                setattr(target, name, type(member)(main_only(member.__func__)))
            elif inspect.isfunction(member):
                setattr(target, name, main_only(member))
        return cast(F, target)

    @functools.wraps(target)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs) if is_main() else None

    return cast(F, guarded)


@contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do. Every rank must enter it."""
    if not is_main():
        barrier()
    try:
        yield
    finally:
        if is_main():
            barrier()
