"""`diagnose.profile`: runs a few steps under torch's profiler."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from scaffold.files import write_text

log = logging.getLogger(__name__)
WARMUP_STEPS = 5
PROFILED_STEPS = 10


def profiled(steps: Iterator[Any], remaining: int, folder: Path, device: torch.device) -> Iterator[Any]:
    """Yield all of the `remaining` steps, and write a trace and a table of a few of them into `folder`."""
    warmup = min(WARMUP_STEPS, max(remaining - PROFILED_STEPS, 0))
    yield from islice(steps, warmup)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        yield from islice(steps, PROFILED_STEPS)
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    table = profile.key_averages().table(sort_by=order, row_limit=15)
    folder.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(folder / "trace.json"))
    write_text(folder / "top_ops.txt", table)
    log.info("%s\nThe trace is %s", table, folder / "trace.json")
    yield from steps
