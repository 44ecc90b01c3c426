"""Factors for the learning rate at a step, counted from 1. Having no state, they can change on a resume."""

import math


def constant(step: int, steps: int, warmup: int = 0) -> float:
    """Rise linearly over `warmup` steps, and then stay at 1."""
    return min(step / warmup, 1.0) if warmup else 1.0


def linear(step: int, steps: int, warmup: int = 0, floor: float = 0.0) -> float:
    """After the warm-up, fall in a straight line towards `floor`."""
    return constant(step, steps, warmup) * (1 - (1 - floor) * _progress(step, steps, warmup))


def cosine(step: int, steps: int, warmup: int = 0, floor: float = 0.0) -> float:
    """After the warm-up, fall along half a cosine towards `floor`."""
    height = (1 + math.cos(math.pi * _progress(step, steps, warmup))) / 2
    return constant(step, steps, warmup) * (floor + (1 - floor) * height)


def stepwise(step: int, steps: int, every: int, factor: float = 0.1, warmup: int = 0) -> float:
    """Multiply the rate by `factor` after each `every` steps."""
    return constant(step, steps, warmup) * factor ** ((step - 1) // every)


def wsd(step: int, steps: int, decay: int, warmup: int = 0, floor: float = 0.0) -> float:
    """Warm up, hold, and then fall in a straight line towards `floor` over the last `decay` steps."""
    return constant(step, steps, warmup) * (1 - (1 - floor) * _progress(step, steps, max(steps - decay, 0)))


def _progress(step: int, steps: int, warmup: int) -> float:
    """The share of the steps after the warm-up that are done, so the last step still moves the weights."""
    return max(step - 1 - warmup, 0) / max(steps - warmup, 1)
