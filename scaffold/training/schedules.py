"""Learning rate schedules. Each returns the factor for a step, counted from 1, in a run of `steps` steps.

They have no state, so a resume can change them.
"""

import math


def constant(step: int, steps: int, warmup: int = 0) -> float:
    """Rise linearly over `warmup` steps, and then stay at 1."""
    if not warmup:
        return 1.0
    return min(step / warmup, 1.0)


def linear(step: int, steps: int, warmup: int = 0, floor: float = 0.0) -> float:
    """After the warm-up, fall in a straight line towards `floor`."""
    progress = _progress(step, steps, warmup)
    return constant(step, steps, warmup) * (1 - (1 - floor) * progress)


def cosine(step: int, steps: int, warmup: int = 0, floor: float = 0.0) -> float:
    """After the warm-up, fall along half a cosine towards `floor`."""
    progress = _progress(step, steps, warmup)
    height = (1 + math.cos(math.pi * progress)) / 2
    return constant(step, steps, warmup) * (floor + (1 - floor) * height)


def stepwise(step: int, steps: int, every: int, factor: float = 0.1, warmup: int = 0) -> float:
    """Multiply the learning rate by `factor` after each `every` steps."""
    drops = (step - 1) // every
    return constant(step, steps, warmup) * factor**drops


def wsd(step: int, steps: int, decay: int, warmup: int = 0, floor: float = 0.0) -> float:
    """Warm up, stay at 1, and then fall in a straight line towards `floor` over the last `decay` steps."""
    progress = _progress(step, steps, start=max(steps - decay, 0))
    return constant(step, steps, warmup) * (1 - (1 - floor) * progress)


def _progress(step: int, steps: int, start: int) -> float:
    """Return the fraction of the steps after `start` that are done. It stays below 1, so the last step still trains."""
    return max(step - 1 - start, 0) / max(steps - start, 1)
