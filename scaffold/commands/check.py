"""`scaffold check` tests whether the user's own experiment is reproducible, with short runs in a scratch folder."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from scaffold.checks.loss_reduction import LossReduction
from scaffold.commands.scratch import scratch_folder
from scaffold.commands.trials import (
    STEPS,
    Experiment,
    LaunchFailed,
    Trial,
    Variation,
    Verdict,
    compare,
    names_that_differ,
)
from scaffold.env import project_folder
from scaffold.errors import Mistake


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser(
        "scaffold check", usage="%(prog)s [--script FILE] [overrides]", description=main.__doc__, allow_abbrev=False
    )
    parser.add_argument("--script", type=Path, metavar="FILE", help="the training script; default: train.py")
    return parser


def main(arguments: list[str]) -> int:
    """Run a few steps of an experiment in several ways. Exit with 1 unless the results are bitwise identical."""
    args, overrides = make_parser().parse_known_args(arguments)
    script = args.script or project_folder() / "train.py"
    if not script.is_file():
        raise Mistake(f"There is no script {script}.")
    for override in overrides:
        if override in ("-m", "--multirun") or override.startswith("resume="):
            raise Mistake("`scaffold check` takes the overrides of one new run, so it accepts neither -m nor resume=.")

    exit_status = 0
    with scratch_folder("check-") as scratch:
        experiment = Experiment(script, overrides, scratch)
        for title, verdict in run_tests(experiment):
            line = f"{verdict.word:<4}  {title}"
            if verdict.detail:
                line += f": {verdict.detail}"
            print(line, flush=True)
            if verdict.word == "FAIL":
                exit_status = 1
    return exit_status


def run_tests(experiment: Experiment) -> Iterator[tuple[str, Verdict]]:
    """Yield the title and the verdict of each test, as soon as that test has finished."""
    reference = _run_reference(experiment)

    repeated = _run_twice(experiment, reference)
    yield "bitwise identical when run twice", repeated
    if repeated.word == "FAIL":
        yield "the other tests", Verdict("skip", "they need the first one to pass")
        return

    yield "bitwise identical when stopped and resumed", _resume(experiment, reference)
    yield "bitwise identical with DataLoader workers", _use_workers(experiment, reference)
    yield "bitwise identical with and without evaluations", _skip_evaluations(experiment, reference)
    yield "bitwise identical when resumed on two processes", _use_two_processes(experiment, reference)
    yield "the same loss for any micro-batch size", _judge_loss_reduction(reference)


def _run_reference(experiment: Experiment) -> Trial:
    """Run the trial that the others are compared with, and make all later trials use its seed."""
    try:
        reference = _run_without_workers_if_possible(experiment)
    except LaunchFailed as error:
        raise Mistake(str(error)) from None
    if len(reference.steps) < 2:
        raise Mistake(f"The script ran {len(reference.steps)} step(s) of `run.steps()`; a check needs at least 2.")
    seed = reference.folder.config()["seed"]  # With seed=null, the trial has chosen a random one.
    experiment.command.append(f"seed={seed}")
    return reference


def _run_without_workers_if_possible(experiment: Experiment) -> Trial:
    """Run a trial without DataLoader workers, and make that the default for later trials if it succeeds.

    The trace can see the dataset's state only in the main process. But some datasets work only in a worker.
    """
    try:
        trial = experiment.trial("batch.workers=0")
    except LaunchFailed as error:
        if error.is_bad_input:
            raise
        return experiment.trial()
    experiment.command.append("batch.workers=0")
    return trial


def _run_twice(experiment: Experiment, reference: Trial) -> Verdict:
    """Repeat the reference trial. Values that differ even then, such as timings, are ignored in later comparisons."""
    try:
        repeat = experiment.trial()
    except LaunchFailed as error:
        verdict = _failed_launch(error)
    else:
        verdict = compare(reference, repeat, Variation.REPEATED)
        reference.ignored = names_that_differ(reference, repeat)

    if verdict.word == "FAIL":
        if reference.folder.config()["determinism"] == "fast":
            verdict.detail += " determinism=fast also allows nondeterministic kernels."
        if reference.gpu == "mps":
            verdict.detail += (
                " On MPS some kernels are nondeterministic, such as an embedding's backward; try device=cpu."
            )
    return verdict


def _resume(experiment: Experiment, uninterrupted: Trial, *overrides: str) -> Verdict:
    """Run a trial that stops halfway and resumes, and compare it with one that had the same overrides."""
    stop = min(STEPS // 2, len(uninterrupted.steps) - 1)  # The experiment may have fewer steps than STEPS.
    try:
        resumed = experiment.trial(*overrides, resume_after=stop)
    except LaunchFailed as error:
        return _failed_launch(error)
    return compare(uninterrupted, resumed, Variation.RESUMED)


def _use_workers(experiment: Experiment, reference: Trial) -> Verdict:
    try:
        with_workers = experiment.trial("batch.workers=2")
    except LaunchFailed as error:
        return _failed_launch(error)
    if not with_workers.last["follows_workers"]:
        return compare(reference, with_workers, Variation.WITH_WORKERS)
    # An IterableDataset that shards itself across workers yields another order with them than without. So the
    # trial cannot equal the reference, and only has to resume exactly.
    with_workers.ignored = reference.ignored
    return _resume(experiment, with_workers, "batch.workers=2")


def _skip_evaluations(experiment: Experiment, reference: Trial) -> Verdict:
    try:
        trial = experiment.trial("every.eval=null")
    except LaunchFailed as error:
        verdict = _failed_launch(error)
    else:
        verdict = compare(reference, trial, Variation.WITHOUT_EVALUATIONS)
    if verdict.word == "FAIL" and reference.last["follows_evaluations"]:
        return Verdict("skip", "ReduceLROnPlateau makes the learning rate depend on the evaluations")
    return verdict


def _use_two_processes(experiment: Experiment, reference: Trial) -> Verdict:
    """Test a resume on two processes. Under determinism=exact, two processes must also equal one."""
    one_process = reference
    try:
        two_processes = experiment.trial("distributed.nproc=2")
        if two_processes.gpu is None and reference.gpu is not None:  # On a Mac, only a single process uses the GPU.
            one_process = experiment.trial("device=cpu")
    except LaunchFailed as error:
        if error.is_bad_input:  # The machine may have only one GPU, for example.
            return Verdict("skip", error.last_line)
        return _failed_launch(error)

    if one_process.folder.config()["determinism"] == "exact":
        step = _first_step_with_different_weights(one_process, two_processes)
        if step is not None:
            return Verdict(
                "FAIL",
                f"at step {step} the weights differ from those on one process, although determinism=exact. "
                "Each micro-batch must be computed independently of the others.",
            )
    two_processes.ignored = reference.ignored
    return _resume(experiment, two_processes, "distributed.nproc=2")


def _judge_loss_reduction(reference: Trial) -> Verdict:
    """Report what the reference trial found when it split a batch into micro-batches."""
    reduction = LossReduction[reference.last["loss_reduction"]]
    if reduction is LossReduction.MEAN_OF_SAMPLES:
        return Verdict("ok")
    if reduction in (LossReduction.OTHER_WEIGHTS, LossReduction.SUM):
        return Verdict("FAIL", reduction.value)
    return Verdict("skip", reduction.value)


def _first_step_with_different_weights(first: Trial, second: Trial) -> int | None:
    for step in sorted(first.steps.keys() & second.steps.keys()):
        first_hash = first.steps[step]["fingerprint"]["weights"]
        second_hash = second.steps[step]["fingerprint"]["weights"]
        if first_hash != second_hash:
            return step
    return None


def _failed_launch(error: LaunchFailed) -> Verdict:
    return Verdict("FAIL", f"the launch ended with an error: {error.last_line}")
