"""Runs some steps of a stored run again in a scratch folder, with the code that it recorded or with today's.

The scratch folder starts empty, or as the run was at one of its checkpoints. Each launch that led from there to the
wanted step is then repeated as an ordinary resume, with its own config, code, processes and threads.
"""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from scaffold.base.formats import read_record
from scaffold.base.pinning import Pin, environment_to_run
from scaffold.building.pretrained import hash_of_weights, open_weights
from scaffold.commands.scratch import Scratch
from scaffold.config.resolve import escaped
from scaffold.env import TEMPLATE, source_folder
from scaffold.errors import Failure, Mistake
from scaffold.folder.code import ARCHIVE, SOURCE, load_code
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Launch
from scaffold.launch.compose import path_override
from scaffold.records.code import check_nothing_needed_is_missing, open_archive
from scaffold.records.earlier_code import check_out, is_from_earlier_release
from scaffold.runs.stopping import EXIT_PAUSED

# These would make the rerun take itself for a rank of the job in which the command was typed, or for its restart.
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "TORCHELASTIC_ERROR_FILE")


class Segment(NamedTuple):
    """Describes the steps that one launch did, and that no later launch did again."""

    number: int  # of the launch, counted from 1
    launch: Launch
    last_step: int


class Program(NamedTuple):
    """Describes how to start one version of the training script."""

    archive: Path
    root: Path  # where the archive's project is taken to be
    overrides: list[str]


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
        raise Mistake(f"{run.path / 'status.json'} has no launch that did step {last_step}.")
    return segments[::-1]


class Rerun:
    """One scratch copy of a run, which `run_segment` moves forward."""

    def __init__(self, run: RunFolder, scratch: Scratch) -> None:
        self.run = run
        self.scratch = scratch
        self._status = run.status_or_recovered()
        self._path = scratch.new_folder()
        self._folders: dict[Any, RunFolder] = {}  # by the value that `branch_from` had

    @property
    def folder(self) -> RunFolder:
        """The folder of the latest segment. Where the run branched, the rerun does, into a new folder."""
        return list(self._folders.values())[-1]

    def run_segment(self, segment: Segment, environment: Mapping[str, str] | None = None) -> None:
        """Resume the copy with a launch's config and recorded code, up to the segment's last step."""
        if not self._folders:
            _check_initial_weights(self.run)
        config = self._config_of(segment)
        folder = self._folders.setdefault(config.get("branch_from"), RunFolder(self._path / str(len(self._folders))))
        if len(self._folders) > 1:
            config["branch_from"] = str(list(self._folders.values())[-2].path)
        folder.path.mkdir(exist_ok=True)
        OmegaConf.save(config, folder.path / "config.yaml")
        status = folder.status()
        if status.is_written:  # The previous segment may have finished the run, which this segment then extends.
            folder.write_status(status.replace(status="interrupted"))

        code_folder = self.run.path / segment.launch.code
        program = self._recorded_program(code_folder)
        arguments = [path_override("resume", folder.path), f"stop_at={segment.last_step}", *program.overrides]
        if self._status.chdir:
            arguments.append("hydra.job.chdir=true")
        variables = environment_to_run(str(program.archive), str(program.root), ["python", "train.py", *arguments])
        for name in LAUNCHER_VARIABLES:
            variables.pop(name, None)
        original_cwd = Path(read_record(code_folder / SOURCE)["cwd"])  # Relative data paths start from there.
        result = self.scratch.run(
            [sys.executable, str(program.archive), *arguments],
            cwd=original_cwd if original_cwd.is_dir() else None,
            env=variables | dict(environment or {}),
        )
        if result.returncode not in (0, EXIT_PAUSED):
            raise Failure(f"The rerun failed:\n{result.stderr.strip()}")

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

    def _recorded_program(self, code_folder: Path) -> Program:
        if is_from_earlier_release(code_folder):
            return self._program_of_earlier_release(code_folder)
        root = project_of(code_folder)
        check_nothing_needed_is_missing(open_archive(code_folder, str(root)), load_code(code_folder))
        copy = self.scratch.new_folder() / "code"  # The rerun's own record links to it, and the run is only read.
        shutil.copytree(code_folder, copy, copy_function=shutil.copyfile)
        return Program(copy / ARCHIVE, root, ["code=current"])

    def _program_of_earlier_release(self, code_folder: Path) -> Program:
        """Check out the recorded commit, and return an archive without files that starts the script in there."""
        tree = self.scratch.new_folder() / "tree"
        source = check_out(code_folder, tree)

        def locate(path: str) -> Path:
            original = Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow links.
            if original.is_relative_to(source["root"]) and (tree / original.relative_to(source["root"])).exists():
                return tree / original.relative_to(source["root"])
            return original

        project = locate(source["project"])
        script = locate(source.get("script") or str(project / "train.py"))
        if (tree / "outside" / script.name).exists():
            script = tree / "outside" / script.name
        first = [str(tree / "outside"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        if project.name != "scaffold" or (project / "pyproject.toml").exists():  # It is not the installed package.
            first = [str(script.parent), source["project"], *first]
        elif script.parent == project:
            script = TEMPLATE / "train.py"

        # As in the run, installed packages come before the import paths. Ignored modules are only in the originals.
        import_paths = self._status.import_paths
        pin = Pin(str(tree))
        pin.start = {
            "script": str(script),
            "module": None,
            "first_paths": [str(locate(path)) for path in first],
            "last_paths": [*(str(locate(path)) for path in import_paths), *first, *import_paths],
        }
        archive = tree.with_name(ARCHIVE)
        archive.write_bytes(pin.to_archive())
        return Program(archive, tree, [])


def project_of(code_folder: Path) -> Path:
    """Return the project in which the command was typed or, outside any, the one that the run was launched from."""
    source = read_record(code_folder / SOURCE)
    if not isinstance(source.get("cwd"), str) or not isinstance(source.get("project"), str):
        raise Mistake(f"{code_folder / SOURCE} is missing or damaged.")
    recorded = Path(source.get("folder") or source["project"])
    current = source_folder()
    is_in_project = (current / "pyproject.toml").exists() and Path.cwd().is_relative_to(current)
    if is_in_project or not recorded.is_dir():
        return current
    return recorded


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
