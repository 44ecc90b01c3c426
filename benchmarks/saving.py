"""What a 600 MB save costs the loop: the wait for a run's first save, for a later one, and the time lost besides."""

import io
import os
import tempfile
import time
import warnings
from contextlib import redirect_stdout

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from benchmarks import loops
from scaffold.launch import launch
from scaffold.models.mlp import MLP

STEPS = 8000  # between two saves, which take longer than a save's writing


def ballast():
    return torch.nn.ParameterList(torch.randn(3_000_000) for _ in range(50)).requires_grad_(False)


def heavy_mlp(**arguments):
    """Its steps are quick, so that all which a save adds to the next one shows."""
    model = MLP(**arguments)
    model[0].ballast = ballast()
    return model


def ours():
    """A real launch. A wait is that for `run.save()`, and for the next step, which leaves its fingerprint."""
    began = np.zeros(4 * STEPS + 2)  # by step, the time at which the one before had been tracked

    def train(run):
        task, _ = run.start()
        for step, batch in run.steps():
            run.track(task.step(batch))
            began[step + 1] = time.perf_counter()
            if step.due(50):
                run.log()
            # The steps have one thread, as those of the other contenders do, and a save has what a run has by default.
            torch.set_num_threads(os.cpu_count() if step % STEPS == 0 else 1)
            if step in (2 * STEPS, 3 * STEPS):
                run.save()

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        model = "model=mlp", "model._target_=benchmarks.saving.heavy_mlp", "batch.size=64", "device=cpu"
        launch(train, [*model, f"steps={4 * STEPS}", f"hydra.run.dir={scratch}", "writers=[tensorboard,local]"])
    usual = (began[2 * STEPS] - began[STEPS + 2]) / (STEPS - 2)
    waits = [began[step + 2] - began[step + 1] - usual for step in (2 * STEPS, 3 * STEPS)]
    return *waits, began[4 * STEPS] - began[3 * STEPS + 2] - (STEPS - 2) * usual


def others(way):
    warnings.simplefilter("ignore")
    state, room = ballast().state_dict(), ballast().state_dict()
    with tempfile.TemporaryDirectory() as scratch:

        def save(step):
            if way == "dcp.async_save":
                return dcp.async_save(state, checkpoint_id=f"{scratch}/{step}")
            if way == "torch.save":
                return torch.save(state, f"{scratch}/{step}.pt")
            for key, value in state.items():
                room[key].copy_(value)

        loops.tuned(1000)
        waits, usual = [], loops.tuned(1000)
        small, optimizer, loader = loops.parts(tuned=True)
        batches = loops.indexed(loader.dataset, 64)
        for step in (1, 2):
            torch.set_num_threads(os.cpu_count())
            began = time.perf_counter()
            writing = save(step)
            waits.append((resumed := time.perf_counter()) - began)
            steps = 0
            torch.set_num_threads(1)
            while writing and not writing.done():
                loops.plain(small, optimizer, batches, 100)
                steps += 100
            lost = time.perf_counter() - resumed - steps * usual
    return *waits, lost
