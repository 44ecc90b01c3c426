"""Finds the first step at which two runs, or two versions of one run's code, differ, and what differs first in it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from scaffold.building.stored import read_whole_checkpoint
from scaffold.checks.fingerprint import RESULTS
from scaffold.checks.step_capture import first_difference
from scaffold.commands.programs import inspectable_program
from scaffold.commands.rerun import (
    LoggedDifference,
    MakeProgram,
    Rerun,
    Segment,
    checkpoint_before,
    last_known_step,
    logged_differences,
    segments_to,
)
from scaffold.commands.scratch import Scratch, scratch_folder
from scaffold.errors import Failure
from scaffold.files import strict_json
from scaffold.folder.folder import RunFolder
from scaffold.reports.opening import open_one_run
from scaffold.runs.inspection import Request
from scaffold.state.hashing import hash_of

ROUNDING = 1e-5  # A difference below this share of a tensor's largest element may come from another order of a sum.
SUBJECTS = {
    "initial weights": "the initial weights of {}",
    "weights": "the weights of {} before the step",
    "batch": "the batch",
    "output": "the output of {}",
    "loss": "the loss",
    "gradient": "the gradient of {}",
    "update": "the update of {}",
}


class Side(NamedTuple):
    """One of the two things that are compared."""

    run: RunFolder
    make_program: MakeProgram

    def rerun_from(self, start: int, scratch: Scratch) -> Rerun:
        """Return a scratch copy at a checkpoint of the run, or at its start."""
        rerun = Rerun(self.run, scratch, self.make_program)
        rerun.start_from(self.run, start)
        return rerun


class Divergence(NamedTuple):
    """The first difference. The defaults say that there is none."""

    step: int | None = None
    what: str | None = None  # a key of SUBJECTS, or a metric's name
    module: str | None = None
    difference: float | None = 0.0  # the largest absolute one, or None if it has no size
    scale: float | None = None  # the largest absolute value

    @classmethod
    def in_log(cls, logged: LoggedDifference) -> "Divergence":
        """Return a difference that only the logged metrics show."""
        if logged.first is None or logged.second is None:
            return cls(logged.step, logged.name, None, None)
        return cls(logged.step, logged.name, None, abs(logged.first - logged.second), abs(logged.first))

    def as_json(self, **more: Any) -> str:
        """Return the line that `--json` prints."""
        fields = {"step": self.step, "module": self.module, "difference": self.difference, "what": self.what}
        return strict_json(fields | more)

    def describe(self) -> str:
        """Return a sentence or two on a difference that was found."""
        if self.what is None:
            return f"Step {self.step} differs, but in no module's output, gradient or weights."
        subject = SUBJECTS[self.what].format(self.module or "the model") if self.what in SUBJECTS else self.what
        text = f"Step {self.step} differs, first in {subject}"
        if not self.difference or self.scale is None:
            return f"{text}."
        text += f", by up to {self.difference:.3g} in values of up to {self.scale:.3g}."
        if math.isfinite(self.difference) and self.difference <= ROUNDING * self.scale:
            text += " That is the size of rounding, as from another order of operations."
        return text


def compare_runs(addresses: list[str], as_json: bool) -> int:
    """Carry out `scaffold diff --first`, and return its exit status."""
    with (
        open_one_run(addresses[0], "metrics.jsonl") as (first, _),
        open_one_run(addresses[1], "metrics.jsonl") as (second, _),
        scratch_folder("diff-") as scratch,
    ):
        end = min(last_known_step(first), last_known_step(second))
        found = _first_divergence(Side(first, inspectable_program), Side(second, inspectable_program), end, scratch)
    if as_json:
        print(found.as_json())
    elif found.step is None:
        print(f"The runs are bitwise identical through step {end}.")
    else:
        print(found.describe())
    return 0 if found.step is None else 1


def search_steps(first: Side, second: Side, start: int, end: int, scratch: Scratch) -> Divergence:
    """Rerun both sides from a checkpoint that they share, and look inside the first step whose result differs."""
    print(f"Comparing steps {start + 1} to {end}.", flush=True)
    request = Request(end, losses=(start + 1, end), fingerprints=True)
    ours, theirs = first.rerun_from(start, scratch), second.rerun_from(start, scratch)

    def differing_steps() -> list[int]:
        both = zip(ours.answered_steps().items(), theirs.answered_steps().values(), strict=False)
        return [step for (step, one), other in both if _differ(first.run, second.run, step, one, other)]

    failures = [_failure_of(lambda: ours.inspect(request)), _failure_of(lambda: theirs.inspect(request))]
    steps = differing_steps()
    if steps:
        return look_inside(first, second, start, steps[0], scratch)
    if len(ours.answered_steps()) != len(theirs.answered_steps()) or not ours.answered_steps():
        raise next(filter(None, failures), Failure(f"The script ended before step {end}."))
    return Divergence()


def look_inside(
    first: Side, second: Side, start: int, step: int, scratch: Scratch, launch: Segment | None = None
) -> Divergence:
    """Capture a step on both sides, and return what differs first in it. If nothing does, `what` is None."""
    folders = []
    for side in (first, second):
        rerun = side.rerun_from(start, scratch)
        rerun.inspect(Request(step, look_inside="capture"), last=launch)
        folders.append(rerun.answers)
    found = first_difference(*folders)
    if found is None:
        return Divergence(step, difference=None)
    kind = "initial weights" if found.kind == "weights" and step == 1 else found.kind
    return Divergence(step, kind, found.module, found.size, found.scale)


def _first_divergence(first: Side, second: Side, end: int, scratch: Scratch) -> Divergence:
    """The logs say where to look first. They may mislead, since two runs may log means over different steps."""
    logged, _ = logged_differences(first.run, second.run)
    losses = [difference for difference in logged if difference.name.endswith("loss")]
    bounds = [difference.step for difference in losses[:1] if 0 < difference.step < end]
    if not logged and _last_equal_checkpoint(first.run, second.run, end + 1) == end:
        return Divergence()
    for bound in [*bounds, end]:
        start = _last_equal_checkpoint(first.run, second.run, bound + 1)
        if start < bound and (found := search_steps(first, second, start, bound, scratch)).step is not None:
            return found
    comparable = (difference for difference in logged if _has_same_intervals(first.run, second.run, difference))
    return next(map(Divergence.in_log, comparable), Divergence())


def _has_same_intervals(first: RunFolder, second: RunFolder, logged: LoggedDifference) -> bool:
    """Return whether both values are of the same steps. A training metric is a mean since the one logged before."""
    previous = [
        max((step for step in run.curves()[logged.name] if step < logged.step), default=0) for run in (first, second)
    ]
    return previous[0] == previous[1] or not logged.name.startswith("train/")


def _last_equal_checkpoint(first: RunFolder, second: RunFolder, before: int) -> int:
    """Return the last step before `before` at which both runs have saved the same state, or 0."""
    for step in sorted(set(first.checkpoints.steps()) & set(second.checkpoints.steps()), reverse=True):
        if not 0 < step < before or any(checkpoint_before(run, step + 1) != step for run in (first, second)):
            continue
        if len({hash_of(read_whole_checkpoint(run, step)["task"]) for run in (first, second)}) == 1:
            return step
    return 0


def _differ(first: RunFolder, second: RunFolder, step: int, ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Compare a step's fingerprints. Each rank sums its own losses, so across processes only weights can agree."""
    keys: tuple[str, ...] = RESULTS
    if len({segments_to(run, step)[-1].launch.processes for run in (first, second)}) > 1:
        keys = ("weights",)
    return any(ours["fingerprint"][key] != theirs["fingerprint"][key] for key in keys)


def _failure_of(action: Callable[[], None]) -> Failure | None:
    """A side may fail after the first difference, as with a NaN that follows from it."""
    try:
        action()
    except Failure as error:
        return error
    return None
