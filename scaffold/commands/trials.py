"""Launch the short trial runs of `scaffold check`, and explain the first difference between two of them.

Each trial writes a trace with one JSON line for each step (see checks/trace.py). A line holds the step's
"fingerprint", which is a hash of its batch, loss, weights and buffers. Under "before" and "after" it also holds a
summary of each value that the task and the data held before and after the step.
"""

import enum
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.base.patterns import is_within
from scaffold.checks.trace import TRACE_VARIABLE
from scaffold.commands.scratch import Scratch
from scaffold.errors import comma_list
from scaffold.folder.folder import RunFolder
from scaffold.launch.compose import path_override
from scaffold.runs.job import EXIT_BAD_INPUT
from scaffold.runs.stopping import EXIT_PAUSED

STEPS = 6
# A trial keeps the run's length, and so its learning rate schedule, and is ended by `stop_at`. With these settings
# and a stop after step 3, step 4 follows both an evaluation and a resume.
SETTINGS = ("name=check", "mirror=null", "every.eval=3", "diagnose.eval_batches=2", "monitor.patience=null")
MOST_NAMES = 4  # A message names at most this many values.

# These phrases describe each part of a fingerprint.
DIFFERS = {
    "batch": "the batch differs",
    "loss": "the loss differs",
    "weights": "the weights differ",
    "buffers": "the buffers differ",
}

TraceLine = dict[str, Any]


class Variation(enum.Enum):
    """A variation says how a trial differs from the one that it is compared with. Its value is the usual advice."""

    REPEATED = "Something is not seeded: an RNG created without a seed, the clock, or the order of a set or of files."
    RESUMED = (
        "Some state is not saved. Move it to the task, which is saved most completely. If an object keeps "
        "its state in C code, list it in the task's `pickled`."
    )
    WITH_WORKERS = (
        "The dataset keeps state between samples. Make each sample depend only on its index and on random numbers."
    )
    WITHOUT_EVALUATIONS = "An evaluation changes state that training reads. Change it only `if self.model.training`."


# A resumed trial gets more specific advice if the trace shows which state was lost.
DATA_ADVICE = "Some of the dataset's state is not saved. Make samples depend only on the index and random numbers."
UNSAVED_ADVICE = "The task lists that value in `unsaved`, but a step needs it."
GLOBAL_ADVICE = "Of global and class variables, only plain values are saved. Make that value an attribute of the task."


class LaunchFailed(Exception):
    """The user's script has ended with an error. The message is its stderr."""

    def __init__(self, exit_status: int, stderr: str) -> None:
        super().__init__(stderr.strip())
        self.is_bad_input = exit_status == EXIT_BAD_INPUT and "allow=[" not in stderr  # That is a finding.

    @property
    def last_line(self) -> str:
        """Return the last line of stderr, which names the error."""
        lines = str(self).splitlines()
        if not lines:
            return ""
        return lines[-1]


@dataclass
class Trial:
    """A trial is a short run of the user's experiment, with its trace."""

    folder: RunFolder
    steps: dict[int, TraceLine]
    # The values with these names differ from run to run without affecting the result, as timings do.
    ignored: frozenset[str] = frozenset()

    @property
    def last(self) -> TraceLine:
        """Return the trace's line for the last step."""
        return self.steps[max(self.steps)]

    @property
    def gpu(self) -> str | None:
        """Return the name of the GPU that the trial ran on, or None for the CPU."""
        return self.folder.status().launches[-1].gpu


@dataclass
class Verdict:
    """A verdict is the result of one test of `scaffold check`."""

    word: str  # "ok", "FAIL" or "skip"
    detail: str = ""


class Experiment:
    """An experiment launches the user's script with their overrides, each time in a new process, as they would."""

    def __init__(self, script: Path, arguments: list[str], scratch: Scratch) -> None:
        self.command = [sys.executable, str(script), *arguments, *SETTINGS]
        self.scratch = scratch

    def trial(self, *overrides: str, resume_after: int | None = None) -> Trial:
        """Train for STEPS steps in a new folder. With `resume_after`, stop after that step and launch again."""
        trial_folder = Path(tempfile.mkdtemp(dir=self.scratch.path))
        run_folder = trial_folder / "run"
        trace_file = trial_folder / "trace.jsonl"
        trace_file.touch()

        overrides = (*overrides, path_override("hydra.run.dir", run_folder))
        if resume_after is not None:
            self._launch(overrides, trace_file, stop_at=resume_after)
        self._launch(overrides, trace_file, stop_at=STEPS)

        steps = {}
        for text in trace_file.read_text(encoding="utf-8").splitlines():
            line = json.loads(text)
            steps[line["step"]] = line
        return Trial(RunFolder(run_folder), steps)

    def _launch(self, overrides: tuple[str, ...], trace_file: Path, stop_at: int) -> None:
        command = [*self.command, *overrides, f"stop_at={stop_at}"]
        env = os.environ | {TRACE_VARIABLE: str(trace_file)}
        process = self.scratch.run(command, env=env)
        if process.returncode not in (0, EXIT_PAUSED):
            raise LaunchFailed(process.returncode, process.stderr)


def compare(expected: Trial, found: Trial, variation: Variation) -> Verdict:
    """Test whether two trials are bitwise identical. If not, name the first step that differs and the likely cause."""
    if variation is Variation.RESUMED and found.last["lost"]:
        lost = comma_list(found.last["lost"], MOST_NAMES)
        advice = "List it in the task's `pickled`, or in `unsaved` if a resume can do without it."
        return Verdict("FAIL", f"{lost} has changed, and is not restored. {advice}")

    for step in sorted(expected.steps.keys() | found.steps.keys()):
        if step not in expected.steps or step not in found.steps:
            return Verdict("FAIL", f"only one of the two runs has a step {step}. {variation.value}")
        difference = _explain_step(expected.steps[step], found.steps[step], expected.ignored, variation)
        if difference:
            return Verdict("FAIL", f"at step {step} {difference}")

    if variation is not Variation.WITHOUT_EVALUATIONS:
        metrics = _differing_validation_metrics(expected, found)
        if metrics:
            return Verdict("FAIL", f"the steps agree, but {comma_list(metrics)} does not. {variation.value}")
    if variation is Variation.RESUMED:
        return Verdict("ok", _remark_on_final_state(expected, found))
    return Verdict("ok")


def names_that_differ(first: Trial, second: Trial) -> frozenset[str]:
    """Return the names of the traced values that differ between two trials, before or after any step."""
    names = set()
    for step in first.steps.keys() & second.steps.keys():
        for moment in ("before", "after"):
            first_values = first.steps[step][moment]
            second_values = second.steps[step][moment]
            for name, _ in first_values.items() ^ second_values.items():
                names.add(name)
    return frozenset(names)


def _explain_step(expected: TraceLine, found: TraceLine, ignored: frozenset[str], variation: Variation) -> str:
    """Say what differs in one step of two trials, why, and what to do. Return "" if the results are the same."""
    parts = []
    for part, expected_hash in expected["fingerprint"].items():
        if found["fingerprint"][part] != expected_hash:
            parts.append(part)
    if parts in ([], ["batch"]):  # A batch may carry something that no step reads, such as a timing.
        return ""
    batch_differs = "batch" in parts

    # A value that differs before the step may be the cause. One that differs only after it may be just an effect.
    causes = _differing_values(expected["before"], found["before"], ignored, in_data=batch_differs)
    advice = variation.value
    if variation is Variation.RESUMED:
        if batch_differs:
            advice = DATA_ADVICE
        elif any(_is_unsaved(name, expected) for name in causes):
            advice = UNSAVED_ADVICE
        elif causes:
            advice = GLOBAL_ADVICE

    sentences = [f"{DIFFERS[parts[0]]}."]
    if causes:
        sentences.append(f"Before that step, {comma_list(causes.values(), MOST_NAMES)}.")
    sentences.append(advice)
    return " ".join(sentences)


def _remark_on_final_state(expected: Trial, resumed: Trial) -> str:
    """Name the values that a resume did not restore, although no step of the trial depended on them."""
    differences = _differing_values(expected.last["after"], resumed.last["after"], expected.ignored, in_data=False)
    unexpected = [text for name, text in differences.items() if not _is_unsaved(name, resumed.last)]
    if not unexpected:
        return ""
    return f"but at the end {comma_list(unexpected, MOST_NAMES)}, which matters if a later step reads it"


def _differing_values(
    expected: dict[str, str], found: dict[str, str], ignored: frozenset[str], in_data: bool
) -> dict[str, str]:
    """Describe each traced value that differs, by name, as in "model.calls is 3 in one run and 0 in the other".

    With `in_data`, leave out the values of the task and the model. Without it, leave out those of the data.
    """
    skipped_prefixes = ("task.", "model.") if in_data else ("data.",)
    # A value that only one run has, such as a cache of the last output, is the least likely cause, so it goes last.
    in_both = expected.keys() & found.keys()
    names = sorted(expected | found, key=lambda name: name not in in_both)

    descriptions = {}
    for name in names:
        if name.startswith(skipped_prefixes) or _without_rank(name) in ignored:
            continue
        expected_value = expected.get(name, "not set")
        found_value = found.get(name, "not set")
        if expected_value == found_value:
            continue
        is_hash = expected_value.startswith("#") or found_value.startswith("#")
        if is_hash:
            descriptions[name] = f"{name} differs"
        else:
            descriptions[name] = f"{name} is {expected_value} in one run and {found_value} in the other"
    return descriptions


def _differing_validation_metrics(expected: Trial, found: Trial) -> list[str]:
    found_metrics = found.folder.status().metrics
    names = []
    for name, value in expected.folder.status().metrics.items():
        if name.startswith("val/") and found_metrics.get(name) != value:
            names.append(name)
    return names


def _is_unsaved(name: str, line: TraceLine) -> bool:
    """Return whether the task lists this value, or an object that contains it, in `unsaved`."""
    return is_within(_without_rank(name), line["unsaved"])


def _without_rank(name: str) -> str:
    """Turn a name such as "task.calls on rank 1", from a trial on several processes, into "task.calls"."""
    return name.partition(" on rank")[0]
