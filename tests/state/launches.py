"""Saves and restores tasks within the test's own process."""

import functools
import io

import torch
from torch import nn

from scaffold.training import Recipe, Task
from scaffold.training.task_state import TaskState


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def launch(construct, kind=Task, keeps_constants=False, **lists):
    """A task as a launch builds it, and its state."""
    torch.manual_seed(0)
    task = type("Mine", (kind,), lists)(
        nn.Sequential(nn.Linear(2, 2)), Recipe(functools.partial(torch.optim.SGD, lr=1))
    )
    construct(task)
    return task, TaskState(task, keeps_constants)


def stored(state):
    torch.save(state.state_dict(), file := io.BytesIO())
    return file.getvalue()


def load(state, data, **options):
    return list(state.load_state_dict(torch.load(io.BytesIO(data), weights_only=True), **options))


def resumed(construct, step, **options):
    """The task of a second launch, after the first has done `step`. Nothing may be lost."""
    task, state = launch(construct, **options)
    step(task)
    data = stored(state)
    task, state = launch(construct, **options)
    assert load(state, data) == []
    return task


def sets(**makers):
    return lambda task: vars(task).update({name: make() for name, make in makers.items()})
