"""A loop that prints how much its memory grows as it starts, and as it saves."""

import os
import re
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from scaffold.launch import launch

FROM_THEN_ON = ExitStack()


class Deep(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(1024, 1024) for _ in range(100))  # 420 MB

    def forward(self, x):
        x = x.repeat(1, 128)
        for block in self.blocks:
            x = block(x)
        return x[:, :3]


def megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1000


@contextmanager
def watching(what):
    readings, done = [megabytes()], threading.Event()

    def watch():
        while not done.wait(0.005):
            readings.append(megabytes())

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    os.write(1, b"grew %d to %s\n" % (max(readings) - readings[0], what))


def train(run):
    with watching(b"start"):
        task, _ = run.start()
    for _, batch in run.steps():  # Each launch has one.
        run.track(task.step(batch))
        task.model.zero_grad()
        FROM_THEN_ON.enter_context(watching(b"save"))
    run.finish()
    FROM_THEN_ON.close()


launch(train)
