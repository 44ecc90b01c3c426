"""List the points of a grid sweep: every combination of the swept values, with the keys of `zip_keys` as one axis."""

import itertools
import math
from typing import Any

from hydra.core.override_parser.types import Override

from scaffold.errors import Mistake, comma_list
from scaffold.launch.hydra_adapter import grid_points
from scaffold.launch.job_names import job_name

MOST_POINTS = 100_000


def points_of(overrides: list[Override], zip_keys: list[str]) -> list[list[str]]:
    """Return the overrides of each job, in Hydra's order. Raise a Mistake if there are too many, or one twice."""
    last_by_key = {override.get_key_element(): override for override in overrides}
    zipped = [each for each in last_by_key.values() if each.key_or_group in zip_keys and each.is_discrete_sweep()]
    _check_zipped(zipped, zip_keys)
    axes = []
    for override in last_by_key.values():
        if not any(override is each for each in zipped):
            axes.append([override])
        elif override is zipped[0]:
            axes.append(zipped)

    count = math.prod(_count_values(axis[0]) for axis in axes)
    if count > MOST_POINTS:
        raise Mistake(f"This sweep has {count:,} points, more than the limit of {MOST_POINTS:,}.")
    choices = []
    for axis in axes:
        _check_values_differ(axis)
        columns = [[text for [text] in grid_points([override])] for override in axis]
        choices.append(list(zip(*columns, strict=True)))
    return [list(itertools.chain(*combination)) for combination in itertools.product(*choices)]


def _check_zipped(zipped: list[Override], zip_keys: list[str]) -> None:
    counts = {override.key_or_group: _count_values(override) for override in zipped}
    unswept = [key for key in zip_keys if key not in counts]
    if unswept:
        raise Mistake(f"zip_keys names {comma_list(unswept)}, for which the sweep has no list of values.")
    if len(set(counts.values())) > 1:
        lengths = comma_list(f"{key} has {count}" for key, count in counts.items())
        raise Mistake(f"The keys of zip_keys need the same number of values, but {lengths}.")


def _check_values_differ(axis: list[Override]) -> None:
    """Raise a Mistake if two points would share a folder."""
    if not axis[0].is_discrete_sweep():
        return
    keys = [override.key_or_group for override in axis]
    rows = zip(*(override.sweep_iterator() for override in axis), strict=True)
    names = [job_name(dict(zip(keys, row, strict=True))) for row in rows]
    if len(set(names)) < len(names):
        typed = " ".join(str(override.input_line) for override in axis)
        message = f"{typed} has a value twice, and those points would be one job."
        if keys == ["seed"]:
            message += " For several seeds, write seed=range(3)."
        raise Mistake(message)


def _count_values(override: Override) -> int:
    if not override.is_discrete_sweep():
        return 1
    if not override.is_range_sweep():
        return len(list(override.sweep_iterator()))
    # A range may be too long to iterate over.
    values: Any = override.value()
    if values.step == 0:
        raise Mistake(f"{override.input_line} has a step of 0.")
    count = math.ceil((values.stop - values.start) / values.step)
    return max(count, 0)
