"""What a task's own objects add to the start and to each save, beside `torch.save` of the same objects."""

import io
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from tabulate import tabulate

from scaffold.checkpoint.buffers import SaveBuffers
from scaffold.training import Recipe, Task
from scaffold.training.task_state import TaskState

ROUNDS = 3


@dataclass
class Transition:
    state: list
    action: int
    reward: float


def transitions():
    return deque((np.full(4, n, "f"), n % 2, 1.0, np.full(4, n + 1, "f"), False) for n in range(100_000))


# Each with whether the constructor makes it, and no step changes it.
OBJECTS = {
    "a deque of 100,000 transitions": (transitions, False),
    "the same, made by the constructor": (transitions, True),
    "100,000 instances of a class": (lambda: [Transition([n, 0.5], n % 2, 1.0) for n in range(100_000)], False),
    "a table of 200,000 values by state": (lambda: {(n, n % 7): n / 3 for n in range(200_000)}, False),
    "an array of 200 MB": (lambda: np.arange(25_000_000.0), False),
    "an unchanged vocabulary of a million words": (lambda: {f"word{n}": n for n in range(1_000_000)}, True),
}


def timed(function):
    began = time.thread_time()
    result = function()
    return time.thread_time() - began, result


def size_of(value):
    torch.save(value, file := io.BytesIO())
    return file.tell()


def measure(make, is_constant):
    """Seconds for `torch.save`; the start, a save and the size, each as a share of that one's."""
    value = make()
    task = Task(torch.nn.Linear(1, 1), Recipe(partial(torch.optim.SGD, lr=0)))
    task.held = value if is_constant else None
    start, state = timed(lambda: TaskState(task))
    task.held = value
    save, copy = timed(lambda: SaveBuffers().copy(state.state_dict()))
    plain, plain_size = timed(lambda: size_of(value))
    return plain, start / plain, save / plain, size_of(copy) / plain_size


def report():
    torch.set_num_threads(1)
    rows = [(name, *np.median([measure(*each) for _ in range(ROUNDS)], 0)) for name, each in OBJECTS.items()]
    headers = ["the task holds", "torch.save, s", "start ÷ that", "a save holds the loop ÷ that", "size ÷ its size"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"), "\n")
