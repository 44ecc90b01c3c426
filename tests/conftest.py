import os

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side. torch reads this when it is imported.

import compileall
import fcntl
import hashlib
import json
import shutil
import signal
from contextlib import suppress
from multiprocessing import forkserver

import pytest
import torch
from hypothesis import settings

from tests.harness import GPU, LAB, ROOT, TRAIN, VISION, WARM, Process, assert_same_run, processes_in, status

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
WARM.set_forkserver_preload(["tests.preload_for_pytest"])


def pytest_sessionstart(session):
    # Under PYTHONDONTWRITEBYTECODE, each new interpreter would otherwise compile the whole package again.
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(ROOT / "scaffold", quiet=2)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        kinds, count = mark.args or ("cuda", "mps"), mark.kwargs.get("count", 1)
        if GPU not in kinds or torch.get_device_module(GPU).device_count() < count:
            pytest.skip(f"needs {count} GPU(s) of kind {' or '.join(kinds)}")


class Lab:
    """A working directory in which the experiment of tests/lab is launched."""

    def __init__(self, path):
        self.path, self.outputs = path, path / "outputs"

    def __getitem__(self, name):
        return self.outputs / name

    def start(self, *args, preset=LAB, cold=False, **env):
        return Process(TRAIN, *preset, *args, cwd=self.path, env=env, cold=cold)

    def train(self, *args, expect=0, **options):
        return self.start(*args, **options).wait(expect)

    def resume(self, name, *args, **options):
        return self.train(f"resume=outputs/{name}", *args, preset=(), **options)

    def torchrun(self, flags, *args, script=TRAIN, **env):
        """Start torchrun from the fork server. It starts its ranks as new interpreters, as it does for a user."""
        launcher = "-m", "torch.distributed.run", *flags.split()
        return Process(*launcher, script, *LAB, *args, cwd=self.path, env=env)

    def scaffold(self, *args, expect=0):
        return Process("-m", "scaffold", *args, cwd=self.path).wait(expect)

    def runs(self):
        return sorted(path.parent for path in self.outputs.rglob("status.json"))


@pytest.fixture
def lab(tmp_path):
    forkserver.ensure_running()  # If it started after a test's chdir, it would be taken for a leftover below.
    yield Lab(tmp_path)
    for pid in set(processes_in(tmp_path)) - {os.getpid()}:  # what a failed test has left
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def vision_python(monkeypatch):
    """The interpreter of the environment that has torchvision and timm."""
    if not (VISION / ".ready").exists():
        pytest.skip("needs the environment that `make test-slow` sets up")
    # That environment is installed without bytecode, and compiling torch again for each process would take long.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return VISION / "bin/python"


@pytest.fixture(scope="session")
def made_once(request, tmp_path_factory):
    """Returns the folder that `make(folder)` has filled for a key. Only the first xdist worker to ask calls `make`."""
    shared = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        shared = shared.parent

    def folder_for(key, make):
        folder = shared / f"shared_{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # Unlike flock, this lock is not inherited by a forked process.
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)  # what a failed attempt has left
                folder.mkdir()
                make(folder)
                folder.with_suffix(".done").touch()
        return folder

    return folder_for


@pytest.fixture(scope="session")
def reference(made_once):
    """Returns the folder of an uninterrupted run with these overrides. Tests only read it."""

    def run(*args, preset=LAB):
        folder = made_once((*preset, *args), lambda path: Lab(path).train("name=reference", *args, preset=preset))
        return Lab(folder)["reference"]

    return run


@pytest.fixture
def resumes(lab, reference):
    """Stops the run "a" after each of `stops`, continues it, and asserts that it ends as if it had never stopped.

    A stop is a step, or a TRIP that kills. `then` has overrides for the later launches. Returns the last one's output.
    """

    def check(*args, stops=(7,), then=(), preset=LAB):
        def launch(*more, **options):
            if not lab["a"].exists():
                return lab.train("name=a", *args, *more, preset=preset, **options)
            if is_killed:  # After a kill people repeat the command, and after a stop they paste the one that it prints.
                return lab.train("name=a", *args, *then, *more, preset=preset, **options)
            return lab.resume("a", *then, *more, **options)

        unverified = []
        for next_launch, stop in enumerate(stops, 2):
            if isinstance(stop, str):
                launch(TRIP=stop, expect=-9)
            else:
                launch(f"stop_at={stop}", expect=75)
                assert status(lab["a"])["step"] == stop
            is_killed = isinstance(stop, str)
            newest = sorted(lab["a"].glob("checkpoints/step_*"))[-1:]
            if is_killed and not any((checkpoint / "next_step.json").exists() for checkpoint in newest):
                unverified.append(next_launch)
        output = launch().output
        assert_same_run(lab["a"], reference(*args, preset=preset), unverified)
        assert len(status(lab["a"])["launches"]) == len(stops) + 1
        return output

    return check


@pytest.fixture
def seen(lab):
    """Trains on a function of tests/lab/datasets_in_use.py, and returns the samples' numbers by step."""

    def train(data, *args, task="Listing", name="a", **options):
        parts = f"task._target_=datasets_in_use.{task}", "data._target_=datasets_in_use.make", f"+data.note={data}"
        train.output = lab.train(f"name={name}", *parts, *args, SEEN=f"{name}.seen", **options).output
        micros = {}  # A step that is done again takes the place of the first time.
        listing = lab.path / f"{name}.seen"
        for line in listing.read_text().splitlines() if listing.exists() else []:
            step, start, numbers = line.split(" ", 2)
            micros[int(step), int(start)] = json.loads(numbers)
        steps = {}
        for (step, _), numbers in sorted(micros.items()):
            steps.setdefault(step, []).extend(numbers)
        return steps

    return train
