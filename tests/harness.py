"""Real training processes for tests and benchmarks, and ways to read what they leave."""

import importlib
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._pytree import tree_flatten_with_path

ROOT = Path(__file__).resolve().parents[1]
TRAIN = str(ROOT / "train.py")
VISION = ROOT / ".venv/vision"  # the environment with torchvision and timm, which the Makefile sets up
LAB = ("--config-dir", str(ROOT / "tests/lab/conf"), "experiment=lab")
SCRIPTS = ROOT / "tests/lab/scripts"
GPU = "cuda" if torch.cuda.device_count() else "mps" if torch.backends.mps.is_available() else None

# Forked from a server that has imported torch, a process starts in milliseconds instead of seconds.
WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(["tests.preload"])


class Process:
    """Runs `python ARGV…` in a session of its own.

    A `cold` one is a new interpreter, and may be any command. A warm one imports `scaffold` from the folder `project`,
    if one is given, and otherwise uses the copy that the fork server has imported.
    """

    def __init__(self, *argv, cwd, env=None, cold=False, project=None):
        argv = [str(each) for each in argv]
        env = os.environ | {"PYTHONUNBUFFERED": "1"} | {key: str(value) for key, value in (env or {}).items()}
        self.log = tempfile.NamedTemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.cold = cold
        if cold:
            command = [sys.executable, *argv] if argv[0].startswith("-") or argv[0].endswith(".py") else argv
            streams = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log}
            self.process = subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **streams)
        else:
            self.process = WARM.Process(target=_become, args=(argv, str(cwd), env, self.log.name, project))
            self.process.start()
        self.pid = self.process.pid

    @property
    def code(self):
        return self.process.poll() if self.cold else self.process.exitcode

    @property
    def output(self):
        return Path(self.log.name).read_text(errors="replace")

    def wait(self, expect=0, timeout=300):
        """`expect` is an exit status, "failure" for any but 0, or None for any."""
        try:
            until(lambda: self.code is not None, timeout, lambda: self.output)
        finally:
            if self.code is None:
                self.send(signal.SIGKILL, group=True)
        assert self.code != 0 if expect == "failure" else expect in (None, self.code), f"{self.code}\n{self.output}"
        return self

    def send(self, number, group=False):
        with suppress(ProcessLookupError):
            (os.killpg if group and os.getpgid(self.pid) == self.pid else os.kill)(self.pid, number)


def _become(argv, cwd, env, log, project):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    if project:
        sys.path.insert(0, str(project))
        for name in list(sys.modules):
            if name.partition(".")[0] == "scaffold":
                del sys.modules[name]
    sys.orig_argv = ["python", *argv]
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")


@contextmanager
def preloaded(*modules, **env):
    """Yield `call(function, *arguments)`, which runs a function in a process that has imported these modules.

    The warm `Process`es that the function starts are forked from that process. So several launches share one import of
    a large library, which the fork server of all the other tests never sees.
    """
    with ProcessPoolExecutor(1, WARM, _preload, (modules, os.environ | env)) as host:
        yield lambda function, *arguments: host.submit(function, *arguments).result()


def _preload(modules, env):
    global WARM
    WARM = multiprocessing.get_context("fork")
    os.environ.update(env)
    for module in modules:
        importlib.import_module(module)


def until(condition, timeout=60, explain=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {timeout} s.\n{explain()}"
        time.sleep(0.01)
    return result


def processes_in(folder):
    """The live processes that work in `folder`, which only those that a test started do."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (entry / "cwd").readlink() == Path(folder).resolve():
                found.append(int(entry.name))
    return found


def status(folder):
    return json.loads((folder / "status.json").read_text())


def verified(folder):
    return [launch.get("verified") for launch in status(folder)["launches"]]


def logged(folder):
    """`metrics.jsonl` as (step, name, value), timings aside."""

    def refuse(word):
        raise AssertionError(f"{word} is not strict JSON")

    rows = [json.loads(line, parse_constant=refuse) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [(row["step"], name, row[name]) for row in rows for name in row if name[:5] not in ("step", "perf/")]


def events(folder):
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}, purge_orphaned_data=False)
    return reader.Reload()


def charted(folder):
    """What TensorBoard's own reader finds, as (step, name, value), timings aside."""
    reader = events(folder / "tensorboard")
    tags = [tag for tag in reader.Tags()["scalars"] if not tag.startswith("perf/")]
    return sorted((event.step, tag, event.value) for tag in tags for event in reader.Scalars(tag))


def weights(folder, which="latest", file="model.pt"):
    return torch.load(folder / "checkpoints" / which / file, weights_only=True)


def bits(tree):
    """Something that compares equal only for the very same values."""

    def exactly(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.is_meta:  # the placeholder of a sharded tensor
            return leaf.dtype, leaf.shape
        return leaf.dtype, leaf.shape, leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()

    return {str(path): exactly(leaf) for path, leaf in tree_flatten_with_path(tree)[0]}


def shards(checkpoint):
    """Return the sharded tensors of a checkpoint folder, whole and by name."""
    if not (checkpoint / "shards").exists():
        return {}
    index = dcp.FileSystemReader(checkpoint / "shards").read_metadata().state_dict_metadata
    tensors = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in index.items()}
    with warnings.catch_warnings(action="ignore"):  # It warns that there is only one process.
        dcp.load(tensors, checkpoint_id=checkpoint / "shards", no_dist=True)
    return tensors


def changes_in(pieces):
    """The changes that a checkpoint's `objects` record, with each object left as its description, and their tensors."""
    from scaffold.state.changes import Action  # tests/release/store.py imports this module without the package.
    from scaffold.state.unpacking import Unpacker

    class DescriptionReader(Unpacker):
        def persistent_load(self, description):
            return description

    pieces = {name: piece for name, piece in pieces.items() if piece}
    reader = DescriptionReader(pieces, [], torch.device("cpu"))
    records = []
    with suppress(EOFError):
        while True:
            records.append(reader.load())
    # Whether a tensor counts as a constant depends on the last launch's constructor, which `init_from` affects.
    either = (Action.FILL_ARRAY, Action.KEEP_CONSTANT)
    records = [record[1:] if record and record[0] in either else record for record in records]
    return records, [piece["tensors"] for piece in sorted(pieces.values(), key=lambda piece: piece["place"])]


def saved_bits(folder, which="latest"):
    """All that a checkpoint holds of the task, whichever launch and ranks wrote it."""
    checkpoint = folder / "checkpoints" / which
    state = {path.name: torch.load(path, weights_only=True) for path in checkpoint.glob("*.pt")}
    training = state.pop("training.pt")
    state |= {key: training.get(key) for key in ("task", "frozen", "lost", "sharded") if training.get(key)}
    state["ranks"] = {
        rank: sorted((entry for entry in own if entry[0][0] == "task"), key=lambda entry: entry[0])
        for rank, own in enumerate(training["ranks"])
    }
    state["ranks"] = {rank: own for rank, own in state["ranks"].items() if own}
    state["objects"] = []
    for own in training["ranks"] if any(training["ranks"]) else training["ranks"][:1]:
        own_objects = {path[1]: piece for path, piece in own if path[0] == "objects"}
        state["objects"].append(changes_in(training["objects"] | own_objects))
    state["shards"] = shards(checkpoint)
    return bits(state)


def assert_same_run(folder, reference, unverified=()):
    """Assert that the saved state, the best metrics and the logs are bitwise identical, with each point logged once.

    Each resume must also have been verified, but for the launches, counted from 1, that `unverified` lists: those that
    may have had no fingerprint to compare with, or no step to redo.
    """
    assert status(folder)["status"] == "finished"
    for which in ("latest", "best") if status(reference)["best"] else ("latest",):
        found, expected = (saved_bits(run, which).items() for run in (folder, reference))
        differing = sorted({path for path, _ in found ^ expected})
        assert not differing, f"The {which} checkpoints differ at {differing[:20]}"
    for number, launch in enumerate(status(folder)["launches"], 1):
        assert launch["verified"] is not False, "A faithful resume raised a false alarm."
        assert launch["verified"] or launch["step"] == 0 or number in unverified, f"Launch {number} verified nothing."
    for key in ("step", "best", "metrics"):
        assert status(folder)[key] == status(reference)[key]
    assert logged(folder) == logged(reference)
    assert charted(folder) == charted(reference)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_ranks(size, function, *arguments):
    """What `function` returns on each of `size` real gloo processes."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [WARM.Process(target=_rank, args=(rank, size, scratch, function, arguments)) for rank in range(size)]
        for each in ranks:
            each.start()
        try:
            until(lambda: all(each.exitcode is not None for each in ranks), timeout=600)
        finally:
            for each in ranks:
                each.kill()
        return [torch.load(f"{scratch}/{rank}.pt", weights_only=False) for rank in range(size)]


def _rank(rank, size, scratch, function, arguments):
    if size > 1:
        torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=size)
    torch.save(function(*arguments), f"{scratch}/{rank}.pt")
    if size > 1:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
