"""`diagnose.profile`: a trace of a few steps, and a table of their top operators."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch

from scaffold.files import write_text

log = logging.getLogger(__name__)
T = TypeVar("T")
WARMUP = 5  # steps
PROFILED = 10


def profiled(steps: Iterator[T], remaining: int, folder: Path, device: torch.device) -> Iterator[T]:
    """Yield the `remaining` steps, and profile a few of them into `folder`."""
    yield from islice(steps, min(WARMUP, max(remaining - PROFILED, 0)))
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        yield from islice(steps, PROFILED)
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    table = profile.key_averages().table(sort_by=order, row_limit=15)
    folder.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(folder / "trace.json"))
    write_text(folder / "top_ops.txt", table)
    log.info("%s\nThe trace is %s", table, folder / "trace.json")
    yield from steps
