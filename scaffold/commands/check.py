"""`scaffold check`: try the promises on the user's own experiment, in a scratch folder."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scaffold.base.patterns import is_within
from scaffold.checks.loss_reduction import LossReduction
from scaffold.checks.verify import TRACE_VARIABLE
from scaffold.commands.scratch import Scratch, scratch_folder
from scaffold.env import project_folder
from scaffold.errors import Mistake, comma_list
from scaffold.folder.folder import RunFolder
from scaffold.launch.compose import path_override
from scaffold.runs.job import EXIT_BAD_INPUT
from scaffold.runs.loop import EXIT_PAUSED

STEPS = 6
# The run keeps its length, and so its schedule; `stop_at` ends it. Step 4 follows both an evaluation and the stop.
SETTINGS = ("name=check", "mirror=null", "every.eval=3", "diagnose.eval_batches=2", "monitor.patience=null")
RESULT_WORDS = {"batch": "the batch differs", "loss": "the loss differs", "weights": "the weights differ"}

ADVICE = {
    "twice": "Something is not seeded: a generator made without a seed, the clock, or the order of a set or of files.",
    "resumed": (
        "Only what the task holds is saved. Move any state from the loop's variables to the task, and list an object "
        "whose state lies in C in the task's `pickled`."
    ),
    "data": "The data's state is not saved: samples and passes must follow from index, epoch and random draws alone.",
    "unsaved": "The task lists that as `unsaved`, though a step needs it.",
    "variable": "The variables of a module or a class are not saved; make that an attribute of the task or the model.",
    "workers": "The dataset keeps state between samples; make each follow from its index and random draws alone.",
    "evaluation": "An evaluation changes state that training reads; change it only `if self.model.training`.",
}


class LaunchFailed(Exception):
    def __init__(self, code: int, output: str) -> None:
        super().__init__(output.strip())
        self.was_refused = code == EXIT_BAD_INPUT


@dataclass
class Trial:
    folder: RunFolder
    steps: dict[int, dict[str, Any]]  # the lines of its trace
    noise: frozenset[str] = frozenset()  # the values that differ from run to run to no effect, as timings do

    @property
    def last(self) -> dict[str, Any]:
        return self.steps[max(self.steps)]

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
            if done.returncode not in (0, EXIT_PAUSED):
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
        straight = _first_trial(experiment)
    except LaunchFailed as error:
        raise Mistake(str(error)) from None
    if len(straight.steps) < 2:
        raise Mistake(f"The script ran {len(straight.steps)} step(s) of `run.steps()`; a check needs at least 2.")
    config = straight.folder.config()
    experiment.command.append(f"seed={config['seed']}")  # It may have been drawn.
    stops = (min(STEPS // 2, len(straight.steps) - 1), STEPS)

    try:
        again = experiment.trial()
        twice = _compare(straight, again, "twice")
        straight.noise = _noise(straight, again)
    except LaunchFailed as error:
        twice = _failed_launch(error)
    if twice.word == "FAIL" and config["determinism"] == "fast":
        twice.detail += " determinism=fast also allows kernels that do not repeat."
    if twice.word == "FAIL" and straight.gpu == "mps":
        twice.detail += " On MPS some kernels do not repeat, such as an embedding's backward; try device=cpu."
    yield "the same bits when run twice", twice
    if twice.word == "FAIL":
        yield "the other promises", Verdict("skip", "they rest on that one")
        return
    yield "the same bits when stopped and resumed", _try(experiment, straight, "resumed", stops=stops)
    yield "the same bits with loader workers", _try_workers(experiment, straight, stops)
    evaluation = _try(experiment, straight, "evaluation", "every.eval=null")
    if evaluation.word == "FAIL" and straight.last["follows_evaluations"]:
        evaluation = Verdict("skip", "ReduceLROnPlateau ties the learning rate to them")
    yield "the same bits with and without evaluations", evaluation
    yield "the same bits when resumed on two processes", _try_two_processes(experiment, straight, stops)
    cut = LossReduction[straight.last["cut"]]
    word = {LossReduction.MEAN_OF_SAMPLES: "ok", LossReduction.OTHER_WEIGHTS: "FAIL"}.get(cut, "skip")
    yield "the same loss however the batch is cut", Verdict(word, cut)


def _first_trial(experiment: Experiment) -> Trial:
    """Without loader workers, where the dataset's state can be seen, unless the data works only with them."""
    try:
        experiment.command.append("batch.workers=0")
        return experiment.trial()
    except LaunchFailed as error:
        if error.was_refused:
            raise
        experiment.command.pop()
        return experiment.trial()


def _try(experiment: Experiment, expected: Trial, kind: str, *overrides: str, **options: Any) -> Verdict:
    try:
        return _compare(expected, experiment.trial(*overrides, **options), kind)
    except LaunchFailed as error:
        return _failed_launch(error)


def _try_workers(experiment: Experiment, without: Trial, stops: tuple[int, ...]) -> Verdict:
    try:
        straight = experiment.trial("batch.workers=2")
    except LaunchFailed as error:
        return _failed_launch(error)
    if not straight.last["follows_workers"]:
        return _compare(without, straight, "workers")
    # A stream that splits itself among the workers has another order with them, so it need only equal itself.
    straight.noise = without.noise
    return _try(experiment, straight, "resumed", "batch.workers=2", stops=stops)


def _try_two_processes(experiment: Experiment, alone: Trial, stops: tuple[int, ...]) -> Verdict:
    try:
        straight = experiment.trial("distributed.nproc=2")
        if straight.gpu is None and alone.gpu is not None:  # On a Mac, only a single process takes the GPU.
            alone = replace(experiment.trial("device=cpu"), noise=alone.noise)
    except LaunchFailed as error:  # It is refused on a machine with one GPU, for example.
        return Verdict("skip", str(error).splitlines()[-1]) if error.was_refused else _failed_launch(error)
    if alone.folder.config()["determinism"] == "exact":
        for step, line in straight.steps.items():
            if step in alone.steps and line["fingerprint"]["weights"] != alone.steps[step]["fingerprint"]["weights"]:
                finding = f"at step {step} the weights differ from one process's, though determinism=exact."
                return Verdict("FAIL", f"{finding} Each micro-batch must be computed without regard to the others.")
    straight.noise = alone.noise
    return _try(experiment, straight, "resumed", "distributed.nproc=2", stops=stops)


def _failed_launch(error: LaunchFailed) -> Verdict:
    last_lines = str(error).splitlines()[-1:]
    return Verdict("FAIL", f"the launch ended with an error: {''.join(last_lines)}")


def _compare(expected: Trial, found: Trial, kind: str) -> Verdict:
    if lost := found.last["lost"] if kind == "resumed" else []:
        advice = "List it in the task's `pickled`, or in `unsaved` if a resume can do without it."
        return Verdict("FAIL", f"{comma_list(lost, 4)} has changed, and is not restored. {advice}")
    for step in sorted(expected.steps.keys() | found.steps.keys()):
        if step not in expected.steps or step not in found.steps:
            return Verdict("FAIL", f"only one of the two runs has a step {step}. {ADVICE[kind]}")
        ours = expected.steps[step]
        theirs = found.steps[step]
        parts = [part for part, value in ours["fingerprint"].items() if value != theirs["fingerprint"][part]]
        if set(parts) - {"batch"}:
            finding = RESULT_WORDS.get(parts[0], "the buffers differ")
            # What differs before the step is the cause; what differs only after it may be a mere effect.
            causes = _differing_values(ours["before"], theirs["before"], expected.noise, of_data="batch" in parts)
            cause = f" Before that step, {comma_list(causes.values(), 4)}." if causes else ""
            if kind == "resumed" and "batch" in parts:
                kind = "data"
            elif kind == "resumed" and causes:
                kind = "unsaved" if any(_is_unsaved(name, ours) for name in causes) else "variable"
            return Verdict("FAIL", f"at step {step} {finding}.{cause} {ADVICE[kind]}")
    if kind == "evaluation":
        return Verdict("ok")
    if differing := _differing_scores(expected, found):
        return Verdict("FAIL", f"the steps agree, but {comma_list(differing)} does not. {ADVICE[kind]}")
    at_end = _differing_values(expected.last["after"], found.last["after"], expected.noise, of_data=False)
    not_saved = [text for name, text in at_end.items() if not _is_unsaved(name, found.last)]
    if not_saved and kind == "resumed":
        return Verdict("ok", f"but at the end {comma_list(not_saved, 4)}, which matters if a later step reads it")
    return Verdict("ok")


def _differing_values(
    ours: dict[str, str], theirs: dict[str, str], noise: frozenset[str], of_data: bool
) -> dict[str, str]:
    """By name, such as "lab.calls is 3 in one run and 0 in the other": of the data, or else of the task."""
    found = {}
    # A value that only one run has, such as a cache of the last output, is the least likely cause.
    for name in sorted(ours | theirs, key=lambda name: name not in ours or name not in theirs):
        values = ours.get(name, "not set"), theirs.get(name, "not set")
        belongs_to_other = name.startswith(("task.", "model.") if of_data else "data.")
        if values[0] != values[1] and not belongs_to_other and name.partition(" on rank")[0] not in noise:
            is_digest = any(value.startswith("#") for value in values)
            found[name] = (
                f"{name} differs" if is_digest else f"{name} is {values[0]} in one run and {values[1]} in the other"
            )
    return found


def _noise(first: Trial, second: Trial) -> frozenset[str]:
    steps = first.steps.keys() & second.steps.keys()
    pairs = [(first.steps[step][when], second.steps[step][when]) for step in steps for when in ("before", "after")]
    return frozenset(name for ours, theirs in pairs for name, _ in ours.items() ^ theirs.items())


def _is_unsaved(name: str, line: dict[str, Any]) -> bool:
    return is_within(name.partition(" on rank")[0], line["unsaved"])


def _differing_scores(expected: Trial, found: Trial) -> list[str]:
    ours = expected.folder.status().metrics
    theirs = found.folder.status().metrics
    return [name for name in ours if name.startswith("val/") and ours[name] != theirs.get(name)]
