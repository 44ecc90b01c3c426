"""`scaffold check`: try the promises on the user's own experiment, in a scratch folder."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.env import project_folder
from scaffold.errors import Mistake, listed
from scaffold.folder.folder import RunFolder
from scaffold.launch.compose import path_override
from scaffold.runs.job import REFUSED
from scaffold.runs.loop import PAUSED
from scaffold.runs.verify import TRACE_VARIABLE
from scaffold.scratch import Scratch, scratch_folder

STEPS = 6
# The run keeps its length, and so its schedule; `stop_at` ends it. Step 4 follows both an evaluation and the stop.
SETTINGS = ("name=check", "every.eval=3", "diagnose.eval_batches=2", "monitor.patience=null", "batch.workers=0")
RESULT_WORDS = {"batch": "the batch differs", "loss": "the loss differs", "weights": "the weights differ"}

ADVICE = {
    "twice": "Something is not seeded: a generator made without a seed, the clock, or the order of a set or of files.",
    "resumed": (
        "Such state is not saved. Keep it on the task, in a buffer, or in an object with a state_dict that the task "
        "holds. A dataset's samples must follow from the index and from random draws alone."
    ),
    "workers": "The dataset keeps state between samples; make each follow from its index and random draws alone.",
    "evaluation": "An evaluation changes state that training reads; change it only `if self.model.training`.",
}


class LaunchFailed(Exception):
    def __init__(self, code: int, output: str) -> None:
        super().__init__(output.strip())
        self.was_refused = code == REFUSED


@dataclass
class Trial:
    folder: RunFolder
    steps: dict[int, dict[str, Any]]  # the lines of its trace

    @property
    def gpu(self) -> str | None:
        return self.folder.status().launches[-1].gpu


@dataclass
class Verdict:
    word: str  # "ok", "FAIL" or "skip"
    detail: str = ""


class Experiment:
    """Launches the user's script, each time in a new process, as the user would."""

    def __init__(self, script: Path, arguments: list[str], scratch: Scratch) -> None:
        self.command = [sys.executable, str(script), *arguments, *SETTINGS]
        self.scratch = scratch

    def trial(self, *overrides: str, stops: tuple[int, ...] = (STEPS,)) -> Trial:
        """Run to each of these steps in turn, in a new folder."""
        place = Path(tempfile.mkdtemp(dir=self.scratch.path))
        trace_file = place / "trace.jsonl"
        trace_file.touch()
        for stop in stops:
            done = self.scratch.run(
                [*self.command, *overrides, path_override("hydra.run.dir", place / "run"), f"stop_at={stop}"],
                env=os.environ | {TRACE_VARIABLE: str(trace_file)},
            )
            if done.returncode not in (0, PAUSED):
                raise LaunchFailed(done.returncode, done.stderr)
        lines = map(json.loads, trace_file.read_text(encoding="utf-8").splitlines())
        return Trial(RunFolder(place / "run"), {line["step"]: line for line in lines})


def main(arguments: list[str]) -> int:
    """Run a few steps of an experiment in several ways, and compare the bits. The exit status is 1 if any differ."""
    parser = argparse.ArgumentParser(
        "scaffold check", usage="%(prog)s [--script FILE] [overrides]", description=main.__doc__, allow_abbrev=False
    )
    parser.add_argument("--script", type=Path, metavar="FILE", help="the training script; default: train.py")
    args, overrides = parser.parse_known_args(arguments)
    script = args.script or project_folder() / "train.py"
    if not script.is_file():
        raise Mistake(f"There is no script {script}.")
    if any(word in ("-m", "--multirun") or word.startswith("resume=") for word in overrides):
        raise Mistake("`scaffold check` takes the overrides of one new run, so neither -m nor resume=.")

    failures = 0
    with scratch_folder("check-") as scratch:
        for promise, verdict in _verdicts(Experiment(script, overrides, scratch)):
            print(f"{verdict.word:<4}  {promise}{': ' if verdict.detail else ''}{verdict.detail}", flush=True)
            failures += verdict.word == "FAIL"
    return 1 if failures else 0


def _verdicts(experiment: Experiment) -> Iterator[tuple[str, Verdict]]:
    try:
        straight = experiment.trial()
    except LaunchFailed as error:
        raise Mistake(str(error)) from None
    if len(straight.steps) < 2:
        raise Mistake(f"The script ran {len(straight.steps)} step(s) of `run.steps()`; a check needs at least 2.")
    config = straight.folder.config()
    experiment.command.append(f"seed={config['seed']}")  # It may have been drawn.
    stops = (min(STEPS // 2, len(straight.steps) - 1), STEPS)

    twice = _try(experiment, straight, "twice")
    if twice.word == "FAIL" and config["determinism"] == "fast":
        twice.detail += " determinism=fast also allows kernels that do not repeat."
    if twice.word == "FAIL" and straight.gpu == "mps":
        twice.detail += " On MPS some kernels do not repeat, such as an embedding's backward; try device=cpu."
    yield "the same bits when run twice", twice
    if twice.word == "FAIL":
        yield "the other promises", Verdict("skip", "they rest on that one")
        return
    yield "the same bits when stopped and resumed", _try(experiment, straight, "resumed", stops=stops)
    yield "the same bits with loader workers", _try(experiment, straight, "workers", "batch.workers=2")
    evaluation = _try(experiment, straight, "evaluation", "every.eval=null")
    if evaluation.word == "FAIL" and straight.steps[1]["follows_evaluations"]:
        evaluation = Verdict("skip", "ReduceLROnPlateau ties the learning rate to them")
    yield "the same bits with and without evaluations", evaluation
    yield "the same bits when resumed on two processes", _try_two_processes(experiment, straight, stops)


def _try(experiment: Experiment, expected: Trial, kind: str, *overrides: str, **options: Any) -> Verdict:
    try:
        return _compare(expected, experiment.trial(*overrides, **options), kind)
    except LaunchFailed as error:
        return _failed_launch(error)


def _try_two_processes(experiment: Experiment, alone: Trial, stops: tuple[int, ...]) -> Verdict:
    try:
        straight = experiment.trial("distributed.nproc=2")
        if straight.gpu is None and alone.gpu is not None:  # On a Mac, only a single process takes the GPU.
            alone = experiment.trial("device=cpu")
    except LaunchFailed as error:  # It is refused on a machine with one GPU, for example.
        return Verdict("skip", str(error).splitlines()[-1]) if error.was_refused else _failed_launch(error)
    if alone.folder.config()["determinism"] == "exact":
        for step, line in straight.steps.items():
            if step in alone.steps and line["fingerprint"]["weights"] != alone.steps[step]["fingerprint"]["weights"]:
                finding = f"at step {step} the weights differ from one process's, though determinism=exact."
                return Verdict("FAIL", f"{finding} Each micro-batch must be computed without regard to the others.")
    return _try(experiment, straight, "resumed", "distributed.nproc=2", stops=stops)


def _failed_launch(error: LaunchFailed) -> Verdict:
    last_lines = str(error).splitlines()[-1:]
    return Verdict("FAIL", f"the launch ended with an error: {''.join(last_lines)}")


def _compare(expected: Trial, found: Trial, kind: str) -> Verdict:
    for step in sorted(expected.steps.keys() | found.steps.keys()):
        if step not in expected.steps or step not in found.steps:
            return Verdict("FAIL", f"only one of the two runs has a step {step}. {ADVICE[kind]}")
        ours = expected.steps[step]
        theirs = found.steps[step]
        parts = [part for part, value in ours["fingerprint"].items() if value != theirs["fingerprint"][part]]
        if set(parts) - {"batch"}:
            finding = RESULT_WORDS.get(parts[0], "the buffers differ")
            # What differs before the step is the cause; what differs only after it may be a mere effect.
            causes = _differing_values(ours["before"], theirs["before"], of_data="batch" in parts)
            cause = f" Before that step, {listed(causes, 4)}." if causes else ""
            return Verdict("FAIL", f"at step {step} {finding}.{cause} {ADVICE[kind]}")
    if kind == "evaluation":
        return Verdict("ok")
    if differing := _differing_scores(expected, found):
        return Verdict("FAIL", f"the steps agree, but {listed(differing)} does not. {ADVICE[kind]}")
    last_step = max(expected.steps)
    lost = _differing_values(expected.steps[last_step]["after"], found.steps[last_step]["after"], of_data=False)
    if lost and kind == "resumed":
        return Verdict("ok", f"but at the end {listed(lost, 4)}, which matters if a later step reads it")
    return Verdict("ok")


def _differing_values(ours: dict[str, str], theirs: dict[str, str], of_data: bool) -> list[str]:
    """Such as "model.calls is 3 in one run and 0 in the other": of the dataset, or else of the task."""
    found = []
    # A value that only one run has, such as a cache of the last output, is the least likely cause.
    for name in sorted(ours | theirs, key=lambda name: name not in ours or name not in theirs):
        values = ours.get(name, "not set"), theirs.get(name, "not set")
        belongs_to_other = name.startswith(("task.", "model.") if of_data else "data.")
        if values[0] != values[1] and not belongs_to_other:
            is_digest = any(value.startswith("#") for value in values)
            found.append(
                f"{name} differs" if is_digest else f"{name} is {values[0]} in one run and {values[1]} in the other"
            )
    return found


def _differing_scores(expected: Trial, found: Trial) -> list[str]:
    ours = expected.folder.status().metrics
    theirs = found.folder.status().metrics
    return [name for name in ours if name.startswith("val/") and ours[name] != theirs.get(name)]
