"""What a 600 MB save costs the loop."""

import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp

from benchmarks import loops
from scaffold.checkpoint.checkpointer import Checkpointer, SaveRequest
from scaffold.distributed.layout import Layout
from scaffold.folder.checkpoints import CheckpointStore
from scaffold.training import Recipe, Task


def measure(way):
    """Seconds that the loop waits for a run's first save and for a later one, and seconds lost while that writes."""
    warnings.simplefilter("ignore")
    model = torch.nn.ParameterList(torch.randn(3_000_000) for _ in range(50))
    task, room = Task(model, Recipe(partial(torch.optim.SGD, lr=0))), {}
    with tempfile.TemporaryDirectory() as scratch:
        checkpointer = Checkpointer(CheckpointStore(Path(scratch)), Layout(), task.recipe.device, keep=3)

        def save(step):
            if way == "ours":
                checkpointer.save({"task": task.state_dict()}, SaveRequest(step, {"model": model}))
                return SimpleNamespace(done=lambda: not checkpointer.is_writing)
            if way == "dcp.async_save":
                return dcp.async_save(model.state_dict(), checkpoint_id=f"{scratch}/{step}")
            if way == "torch.save":
                return torch.save(model.state_dict(), f"{scratch}/{step}.pt")
            for key, value in model.state_dict().items():
                room[key] = room[key].copy_(value) if key in room else value.clone()

        if way == "ours":  # A run does this after its first step. Here the first save comes 2,000 small steps later.
            checkpointer.prepare(lambda: {"task": task.state_dict()})
        loops.tuned(1000)
        waits, usual = [], loops.tuned(1000)
        small, optimizer, loader = loops.parts(tuned=True)
        batches = loops.indexed(loader.dataset, 64)
        for step in (1, 2):
            torch.set_num_threads(os.cpu_count())  # as a run has by default
            began = time.perf_counter()
            writing = save(step)
            waits.append((resumed := time.perf_counter()) - began)
            steps = 0
            torch.set_num_threads(1)
            while writing and not writing.done():
                loops.plain(small, optimizer, batches, 100)
                steps += 100
            lost = time.perf_counter() - resumed - steps * usual
        checkpointer.close()
    return *waits, lost
