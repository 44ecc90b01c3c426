import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import crash
from scaffold.checkpoint.checkpointer import Checkpointer, SaveRequest, newest_valid_step
from scaffold.checkpoint.format import read_state
from scaffold.distributed.layout import Layout
from scaffold.errors import Mistake
from scaffold.folder.checkpoints import CheckpointStore
from scaffold.training import Recipe, Task
from tests.harness import LAB, SCRIPTS, Process, assert_same_run, contents, on_ranks, status, weights


def steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step_*"))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_the_newest_the_best_and_milestones_are_kept(lab):
    lab.train("name=a", "checkpoint.keep=2", "checkpoint.keep_every=7", "monitor.mode=max", "stop_at=15", expect=75)
    lab.resume("a", "checkpoint.keep_every=null")
    assert steps(lab["a"]) == [5, 7, 14, 16, 20]
    links = [str((lab["a"] / "checkpoints" / name).readlink()) for name in ("latest", "best")]
    assert links == ["step_00000020", "step_00000005"]


def test_saves_also_come_by_the_clock_and_a_run_of_a_newer_format_is_left_alone(lab):
    lab.train("name=a", "stop_at=3", "checkpoint.minutes=1e-9", expect=75)
    assert steps(lab["a"]) == [1, 2, 3]
    (lab["a"] / "status.json").write_text(json.dumps({"format": 2}))
    assert "has format 2, newer than" in lab.resume("a", expect=2).output
    assert steps(lab["a"]) == [1, 2, 3]


@pytest.mark.slow
def test_a_run_continues_exactly_from_the_checkpoint_before_a_damaged_one(lab, reference):
    lab.train("name=a", "stop_at=13", expect=75)
    flip(lab["a"] / "checkpoints/latest/model.pt")
    output = lab.resume("a").output
    assert "damaged" in output
    assert "goes on from step 12" in output
    assert len(list(lab["a"].glob("checkpoints/damaged_00000013*"))) == 1
    assert_same_run(lab["a"], reference())


@pytest.mark.slow
def test_a_run_with_no_valid_checkpoint_exits_and_changes_nothing(lab):
    lab.train("name=a", "stop_at=5", expect=75)
    for path in lab["a"].glob("checkpoints/step_*/model.pt"):
        flip(path)
    before = contents(lab["a"])
    assert "No checkpoint is valid" in lab.train("name=a", expect=2).output
    assert contents(lab["a"]) == before


@pytest.mark.parametrize(
    ("trip", "message"),
    [("nan@7", "train/loss is not finite at step 7"), ("poison@8", "head.bias is not finite at step 8")],
)
def test_what_is_not_finite_stops_the_run_and_is_never_saved(lab, trip, message):
    output = lab.train("name=a", TRIP=trip, expect=1).output
    assert message in output
    assert "Traceback" not in output
    assert (status(lab["a"])["status"], steps(lab["a"])) == ("failed", [4, 5])
    assert weights(lab["a"])["head.bias"].isfinite().all()


@pytest.mark.slow
def test_a_full_disk_ends_the_run_with_the_cause_and_keeps_earlier_checkpoints(lab, reference):
    lab.outputs.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", lab.outputs], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        lab.train("name=a", "model.width=128", "stop_at=6", expect=75)
        (lab.outputs / "filler").write_bytes(bytes(shutil.disk_usage(lab.outputs).free - 200_000))
        output = lab.resume("a", expect=1).output
        assert output.splitlines()[-1].startswith("Could not ")  # save, or log: the two race for the last bytes
        assert "No space left on device" in output
        assert (steps(lab["a"]), status(lab["a"])["status"]) == ([4, 5, 6], "failed")
        (lab.outputs / "filler").unlink()
        lab.resume("a")
        assert_same_run(lab["a"], reference("model.width=128"), unverified=[2])
    finally:
        subprocess.run(["umount", "--lazy", lab.outputs], check=True)


def test_a_pointer_file_stands_in_where_links_are_not_allowed(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    directory = CheckpointStore(tmp_path)
    directory.path(3).mkdir()
    directory.update_links(3, 3)
    assert (tmp_path / "latest").read_text() == "step_00000003\n"
    assert directory.find("latest", best=3) == tmp_path / "step_00000003"


@pytest.fixture
def task():
    return Task(torch.nn.Linear(2, 1), Recipe(partial(torch.optim.SGD, lr=1)))


@pytest.fixture
def checkpointer(tmp_path):
    with closing(Checkpointer(CheckpointStore(tmp_path), Layout(), torch.device("cpu"), keep=3)) as checkpointer:
        yield checkpointer


def save(checkpointer, task, step):
    state = {"task": task.state_dict(), "data": {"stream": None}, "progress": {"step": step}}
    checkpointer.save(state, SaveRequest(step, {"model": task.model}))


@pytest.fixture
def store(checkpointer, task, tmp_path):
    """The checkpoints of steps 1 and 2."""
    for step in (1, 2):
        save(checkpointer, task, step)
    checkpointer.wait()
    return CheckpointStore(tmp_path)


@pytest.mark.parametrize("file", ["model.pt", "training.pt", "checkpoint.json"])
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: os.truncate(path, 40)], ids=["flip", "gone", "cut"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(store, file, damage, caplog):
    damage(store.path(2) / file)
    assert newest_valid_step(store, Layout(), last_saved=2) == 1
    assert "damaged" in caplog.text
    assert (store.steps(), len(list(store.folder.glob("damaged_00000002*")))) == ([1], 1)


def test_with_no_valid_checkpoint_a_run_never_starts_over(store):
    for step in (1, 2):
        flip(store.path(step) / "model.pt")
    for _ in range(2):
        with pytest.raises(Mistake, match="No checkpoint is valid"):
            newest_valid_step(store, Layout(), last_saved=2)
    shutil.rmtree(store.folder)
    with pytest.raises(Mistake, match="saved at step 2, but has no checkpoint"):
        newest_valid_step(store, Layout(), last_saved=2)


def test_a_checkpoint_of_a_newer_format_is_an_error_and_is_not_set_aside(store):
    (store.path(2) / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(Mistake, match="has format 2, newer than"):
        newest_valid_step(store, Layout(), last_saved=2)
    assert store.steps() == [1, 2]


def test_the_loop_goes_on_while_its_copy_is_written(checkpointer, task, tmp_path):
    release, expected = threading.Event(), task.model.weight.tolist()
    checkpointer._thread.submit(release.wait)
    save(checkpointer, task, 1)
    task.model.weight.data += 1
    first = [each.data_ptr() for each in checkpointer._buffers.tensors.values()]
    assert list(tmp_path.iterdir()) == []
    release.set()
    save(checkpointer, task, 2)
    assert torch.load(tmp_path / "step_00000001/model.pt")["weight"].tolist() == expected
    assert [each.data_ptr() for each in checkpointer._buffers.tensors.values()] == first


def test_the_first_save_copies_into_buffers_that_were_made_ahead(checkpointer, task, tmp_path):
    checkpointer.prepare(lambda: {"task": task.state_dict()})
    checkpointer.wait()
    prepared = list(checkpointer._buffers.tensors.values())
    save(checkpointer, task, 1)
    checkpointer.wait()
    assert list(map(id, checkpointer._buffers.tensors.values())) == list(map(id, prepared)) != []
    assert torch.load(tmp_path / "step_00000001/model.pt")["weight"].equal(task.model.weight)


def test_a_sparse_buffer_is_saved(checkpointer, task, tmp_path):
    task.model.register_buffer("graph", torch.eye(2).to_sparse())
    save(checkpointer, task, 1)
    checkpointer.wait()
    assert read_state(tmp_path / "step_00000001")["task"]["model"]["graph"].to_dense().tolist() == [[1, 0], [0, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["bf16", "lost_disk"])
def test_a_short_crash_test(capsys, setting):
    crash.main([setting, "--kills=8"])
    assert "all bit-identical" in capsys.readouterr().out


def threads_around_a_save(folder):
    torch.set_num_threads(2)
    model = torch.nn.Linear(1000, 1000)
    model.weight.data.add_(1)  # This starts the main thread's OpenMP threads.
    task = Task(model, Recipe(partial(torch.optim.SGD, lr=1)))
    checkpointer = Checkpointer(CheckpointStore(folder), Layout(), torch.device("cpu"), keep=3)
    before = len(list(Path("/proc/self/task").iterdir()))
    checkpointer.prepare(lambda: {"task": task.state_dict()})
    save(checkpointer, task, 1)
    checkpointer.wait()
    started = len(list(Path("/proc/self/task").iterdir())) - before
    return started, torch.get_num_threads(), ThreadPoolExecutor(1).submit(torch.get_num_threads).result()


def test_saving_starts_no_openmp_threads_and_leaves_the_count_of_other_threads_alone(tmp_path):
    assert on_ranks(1, threads_around_a_save, tmp_path) == [(0, 2, 2)]


def test_a_checkpoint_and_its_curves_are_on_the_disk_before_it_counts(lab):
    Process(SCRIPTS / "noting_syncs.py", *LAB, "name=a", "steps=2", "ema=0.9", cwd=lab.path).wait()
    events = (lab.path / "syncs").read_text().splitlines()
    checkpoint = lab["a"] / "checkpoints/step_00000002"
    commit = events.index(f"rename {checkpoint.name}")

    def synced(*paths):
        return {f"sync {path.stat().st_ino}" for path in paths}

    curves = lab["a"] / "metrics.jsonl", *lab["a"].glob("tensorboard/*")
    assert len(list(checkpoint.iterdir())) == 4
    assert synced(checkpoint, *checkpoint.iterdir(), *curves) <= set(events[:commit])
    assert synced(checkpoint.parent) <= set(events[commit : events.index("rename latest")])
    assert synced(lab["a"] / "status.json") <= set(events[commit:])
