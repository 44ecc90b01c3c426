"""Runs some steps of a stored run again in a scratch folder, with the code that it recorded or with today's.

The scratch folder starts empty, or as the run was at one of its checkpoints. Each launch that led from there to the
wanted step is then repeated as an ordinary resume, with its own config, processes and threads.
"""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from tqdm import tqdm

from scaffold.base.formats import read_record
from scaffold.base.pinning import environment_to_run
from scaffold.building.pretrained import hash_of_weights, open_weights
from scaffold.checkpoint.format import read_progress
from scaffold.commands.programs import Program, source_of
from scaffold.commands.scratch import Scratch
from scaffold.config.resolve import escaped
from scaffold.errors import Failure, Mistake
from scaffold.folder.checkpoints import Damaged, check_files, copy_checkpoint, link_or_copy
from scaffold.folder.download import fetch_checkpoint
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Launch
from scaffold.launch.compose import path_override
from scaffold.runs.inspection import PROGRESS, STEPS, Request
from scaffold.runs.job import EXIT_BAD_INPUT
from scaffold.runs.stopping import EXIT_PAUSED

MakeProgram = Callable[[Path, list[str], Scratch], Program]  # one of the functions in `programs.py`
# These would make the rerun take itself for a rank of the job in which the command was typed, or for its restart.
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "TORCHELASTIC_ERROR_FILE")


class Segment(NamedTuple):
    """Describes the steps that one launch did, and that no later launch did again."""

    number: int  # of the launch, counted from 1
    launch: Launch
    last_step: int


class LoggedDifference(NamedTuple):
    """A value that two runs have logged differently. A value that is not finite is None."""

    step: int
    name: str
    first: float | None
    second: float | None


def segments_to(run: RunFolder, last_step: int) -> list[Segment]:
    """Return the segments that lead to `last_step`, in order. They are found from the last launch backwards."""
    launches = run.status_or_recovered().launches
    segments = []
    end = last_step
    for number in range(len(launches), 0, -1):
        launch = launches[number - 1]
        if launch.step < end:
            segments.append(Segment(number, launch, end))
            end = launch.step
    if not segments:
        raise Mistake(f"{run.address} has no launch that did step {last_step}.")
    return segments[::-1]


def last_known_step(run: RunFolder) -> int:
    """Return the last step that a run is known to have done. One that was killed or has failed may have done more."""
    status = run.status_or_recovered()
    not_finite = re.findall(r"--step (\d+)$", status.error)
    logged = [step for step, _ in run.logged_rows()]
    return max(status.step, *run.checkpoints.steps(), *logged, *map(int, not_finite), 0)


def checkpoint_before(run: RunFolder, step: int) -> int:
    """Return the newest intact checkpoint before a step, or 0. For a run at a URL, download it."""
    for saved in reversed(run.checkpoints.steps()):
        if 0 < saved < step:
            try:
                fetch_checkpoint(run, run.checkpoints.path(saved))
                check_files(run.checkpoints.path(saved))
                return saved
            except Damaged as error:
                print(f"{error} An earlier start is used.", file=sys.stderr)
    return 0


def logged_differences(first: RunFolder, second: RunFolder) -> tuple[list[LoggedDifference], int]:
    """Return the values that both runs have logged and that differ, in order, and how many were compared."""
    ours, theirs = first.curves(), second.curves()
    differences = []
    compared = 0
    for name in ours.keys() & theirs.keys():
        if name.startswith("perf/"):
            continue
        for step in ours[name].keys() & theirs[name].keys():
            compared += 1
            if ours[name][step] != theirs[name][step]:
                differences.append(LoggedDifference(step, name, ours[name][step], theirs[name][step]))
    return sorted(differences, key=lambda difference: difference[:2]), compared


class Rerun:
    """One scratch copy of a run, which `run_segment` and `inspect` move forward."""

    def __init__(self, run: RunFolder, scratch: Scratch, make_program: MakeProgram) -> None:
        self.run = run
        self.scratch = scratch
        self.step = 0  # the one that the copy has reached
        self.answers = scratch.new_folder()  # where the launches of `inspect` write
        self._make_program = make_program
        self._status = run.status_or_recovered()
        self._folders: dict[Any, RunFolder] = {}  # by the value that `branch_from` had

    @property
    def folders(self) -> list[RunFolder]:
        """The copy's folders. Where the run branched, the copy does, into a new folder."""
        return list(self._folders.values())

    def start_from(self, source: RunFolder, step: int) -> None:
        """Begin at a checkpoint of the run, or of another copy of it. Step 0 is the start of the run."""
        if step == 0:
            return
        checkpoint = source.checkpoints.path(step)
        segment = segments_to(self.run, step)[-1]
        saved_by = read_progress(checkpoint)["launch"] or segment.number
        config = self._config_of(segment)
        folder = self._folder_for(config)
        copy_checkpoint(checkpoint, folder.checkpoints.path(step), link_or_copy)
        folder.launch(saved_by).mkdir(parents=True)
        OmegaConf.save(config, folder.launch(saved_by) / "config.yaml")
        OmegaConf.save(config, folder.path / "config.yaml")

        status = source.status_or_recovered()
        status = status.replace(launches=status.launches[:saved_by], step=step, saved=step, metrics={}, best={})
        fields = {name: value for name, value in vars(status).items() if name not in ("parent", "loop_left_at")}
        folder.write_status(type(status)(**fields).replace(status="interrupted"))
        self.step = step

    def run_segment(
        self, segment: Segment, request: Request | None = None, should_stop: Callable[[], bool] = lambda: False
    ) -> None:
        """Resume the copy with a launch's config, up to the segment's last step, or until `should_stop()`."""
        if self.step == 0:
            _check_initial_weights(self.run)
        config = self._config_of(segment)
        folder = self._folder_for(config)
        if len(self._folders) > 1:
            config["branch_from"] = str(self.folders[-2].checkpoints.path(self._branch_point(folder)))
        if request is not None:  # The inspected launch deletes the checkpoints that it no longer needs.
            config["checkpoint"]["keep"] = len(request.saves) + 2
        OmegaConf.save(config, folder.path / "config.yaml")
        status = folder.status()
        if status.is_written:  # The previous segment may have finished the run, which this segment then extends.
            folder.write_status(status.replace(status="interrupted"))

        code_folder = self.run.path / segment.launch.code
        program = self._make_program(code_folder, self._status.import_paths, self.scratch)
        arguments = [path_override("resume", folder.path), f"stop_at={segment.last_step}"]
        if program.knows_key_code:
            arguments.append("code=current")
        if self._status.chdir:
            arguments.append("hydra.job.chdir=true")
        variables = environment_to_run(str(program.archive), str(program.root), ["python", "train.py", *arguments])
        for name in LAUNCHER_VARIABLES:
            variables.pop(name, None)
        if request is not None:
            variables |= request.as_environment()
        original_cwd = Path(source_of(code_folder)["cwd"])  # Relative data paths start from there.
        result = self.scratch.run(
            [sys.executable, str(program.archive), *arguments],
            cwd=original_cwd if original_cwd.is_dir() else None,
            env=variables,
            should_stop=should_stop,
            is_interactive=request is not None and request.debugs,
        )
        self.step = segment.last_step
        if result.returncode in (0, EXIT_PAUSED) or should_stop():
            return
        lines = [line for line in result.stderr.strip().splitlines() if not line.startswith("Warning: Changed since")]
        message = "\n".join(lines).replace(str(folder.path), self.run.address)
        if result.returncode == EXIT_BAD_INPUT:
            stored_config = f"{self.run.address}/launches/{segment.number}/config.yaml"
            cause = re.sub(r" If you mean it, add .*", "", message)
            raise Mistake(f"The launch with {stored_config} cannot be repeated: {cause}")
        raise Failure(f"The rerun failed:\n{message}")

    def inspect(
        self, request: Request, should_stop: Callable[[], bool] = lambda: False, last: Segment | None = None
    ) -> None:
        """Go on to the request's last step, and show the progress. `last` may name the one launch to do that as."""
        status = self._status
        request = replace(request, rules=status.rules, data_digest=status.data_digest, folder=str(self.answers))
        segments = [segment for segment in segments_to(self.run, request.last_step) if segment.last_step > self.step]
        first_step = self.step
        is_hidden = request.debugs or request.last_step - first_step < 2
        seconds = 0.1 if sys.stderr.isatty() else 30
        total = request.last_step - first_step
        with tqdm(total=total, unit="step", mininterval=seconds, disable=is_hidden, leave=False) as bar:

            def poll() -> bool:
                bar.update(max(self.latest_step() - 1 - first_step - bar.n, 0))
                return should_stop()

            for segment in [last] if last else segments:
                part = request
                if segment.last_step < request.last_step:
                    part = replace(request, last_step=segment.last_step, saves=[*request.saves, segment.last_step])
                    part = replace(part, look_inside="", debugs=False, keeps_batch=False)
                self.run_segment(segment, part, poll)
                if should_stop():
                    return

    def latest_step(self) -> int:
        """Return the latest step that an inspected launch has noted the beginning of, or 0."""
        return max(map(int, self._whole_lines(PROGRESS)[-1:]), default=0)

    def answered_steps(self) -> dict[int, dict[str, Any]]:
        """Return the loss, and the fingerprint if it was requested, of each wanted step that has been done."""
        return {line["step"]: line for line in map(json.loads, self._whole_lines(STEPS))}

    def _whole_lines(self, name: str) -> list[str]:
        path = self.answers / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def _folder_for(self, config: dict[str, Any]) -> RunFolder:
        if config.get("branch_from") not in self._folders:
            self._folders[config.get("branch_from")] = RunFolder(self.scratch.new_folder())
        return self._folders[config.get("branch_from")]

    def _branch_point(self, branch: RunFolder) -> int:
        parent = branch.status().parent
        return parent.step if parent else self.step

    def _config_of(self, segment: Segment) -> dict[str, Any]:
        """Return a launch's config, with its processes and threads, and with no tracker or mirror."""
        self.run.whole_config(segment.number)  # This raises a Mistake if the file is missing or damaged.
        # The recorded code may not know today's keys, so it gets the config as stored, without their defaults.
        config = read_record(self.run.launch(segment.number) / "config.yaml")
        if self._status.initial:
            config["init_from"] = escaped(self._status.initial["loaded"])
        config["distributed"]["nproc"] = segment.launch.processes
        config["threads"] = segment.launch.threads
        config["writers"] = {"local": {"_target_": "scaffold.writers.LocalWriter"}}
        if config.get("mirror"):
            config["mirror"] = None
        return config


def _check_initial_weights(run: RunFolder) -> None:
    """Raise a Mistake if the weights that the run loaded by `init_from` are gone, or have changed."""
    initial = run.status_or_recovered().initial
    if not initial:
        return
    try:
        with open_weights(initial["loaded"]) as weights:
            is_unchanged = hash_of_weights(weights) == initial["digest"]
    except Mistake:
        is_unchanged = False
    if not is_unchanged:
        raise Mistake(f"The run began from {initial['loaded']}, by init_from, and those weights are no longer there.")
