"""These work in a clone of their own, with its own history."""

import io
import json
import shutil
import subprocess
import zipfile

import pytest

from tests.harness import ROOT, Process, contents, status

pytestmark = pytest.mark.slow
OWN = "--config-dir", "lab/conf", "experiment=lab"

WORD = "hunter2"  # A file that spelled it as a password would be left out of each run's recorded code.


@pytest.fixture
def clone(tmp_path):
    for name in ("scaffold", "conf", "tests/lab"):
        shutil.copytree(ROOT / name, tmp_path / name.removeprefix("tests/"), ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("train.py", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    git(tmp_path, "init")
    git(tmp_path, "remote", "add", "origin", f"https://me:{WORD}@example.org/project.git")
    git(tmp_path, "config", "diff.noprefix", "true")
    commit(tmp_path)
    return tmp_path


def git(folder, *args):
    return subprocess.check_output(["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *args], cwd=folder)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "work")


def python(clone, *args, expect=0, **env):
    return Process(*args, cwd=clone, env={"PYTHONPATH": "", **env}, cold=True).wait(expect).output


def reproduce(clone, run, expect=0, **env):
    """The command starts warm, with this repository's library. Its reruns use the code that the run recorded."""
    process = Process("-m", "scaffold", "reproduce", run, cwd=clone, env={"PYTHONPATH": "", **env})
    return process.wait(expect).output


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_run_from_a_dirty_tree_reproduces_after_the_tree_has_changed(clone):
    run, parts = clone / "outputs/a", clone / "lab/parts.py"
    (clone / "lab/squash.py").write_text("from torch.nn import GELU as Squash\n")
    edit(parts, "nn.Tanh()", "__import__('squash').Squash()")
    (clone / "large.py").write_text("#" * 2**21)
    (clone / ".env").write_text("hunter2")
    (clone / "data").mkdir()
    (clone / "data/ignored.py").write_text("hunter2")
    python(clone, "train.py", *OWN, "name=a", "steps=7")
    assert (run / "code/commit.txt").read_bytes() == git(clone, "rev-parse", "HEAD")
    assert [path.name for path in contents(run / "code/untracked")] == ["squash.py"]
    assert not any(b"hunter2" in data for data in contents(run).values())

    edit(clone / "lab/squash.py", "GELU", "SiLU")
    assert "Changed since the last launch, code: lab/squash.py" in python(
        clone, "train.py", "resume=outputs/a", "steps=20", "optimizer.lr=0.005", "distributed.nproc=2"
    )
    assert status(run)["launches"][1]["drift"] == ["code: lab/squash.py", "processes: 1 -> 2"]

    edit(clone / "lab/squash.py", "SiLU", "ReLU")
    edit(clone / "scaffold/loading/orders.py", "ROUNDS = 12", "ROUNDS = 11")
    commit(clone)
    before = git(clone, "status", "--porcelain"), git(clone, "rev-parse", "HEAD"), contents(run)
    assert "bit-identical" in python(clone, "-m", "scaffold", "reproduce", run)
    assert (git(clone, "status", "--porcelain"), git(clone, "rev-parse", "HEAD"), contents(run)) == before


def test_a_difference_is_reported_with_its_step_and_the_drift(clone):
    python(clone, "train.py", *OWN, "name=a", TRIP="")
    edit(clone / "outputs/a/code/packages.txt", "numpy==", "numpy==0.")
    output = reproduce(clone, "outputs/a", expect=1, SHORTER=1)
    assert "Differs first at step 3: train/" in output
    assert "numpy 0." in output


def test_a_run_outside_git_reproduces_and_examples_can_be_deleted(clone):
    for name in (".git", "scaffold/tasks", "scaffold/models", "scaffold/datasets"):
        shutil.rmtree(clone / name)
    python(clone, "train.py", *OWN, "name=a")
    assert "not in a git commit" in (clone / "outputs/a/code/commit.txt").read_text()
    assert "bit-identical" in reproduce(clone, "outputs/a")
    assert json.loads(python(clone, "-m", "scaffold", "eval", "outputs/a", "--json"))["val/counted"] == 101


def test_an_edit_is_noticed_in_a_module_that_git_ignores_and_in_a_script_of_ones_own(clone):
    (clone / ".git/info/exclude").write_text("private.py\n")
    (clone / "private.py").write_text(f"PASSWORD = '{WORD}'\n")
    (clone / "mine.py").write_text("import private\n" + (clone / "train.py").read_text())
    edit(clone / "mine.py", "        run.track(", "        task.model.blocks[0][2].p = 0.5\n        run.track(")
    python(clone, "mine.py", *OWN, "name=a", "stop_at=7", expect=75)
    assert "bit-identical" in reproduce(clone, "outputs/a")
    edit(clone / "private.py", "2", "23")
    assert "code: private.py" in python(clone, "mine.py", "resume=outputs/a", "stop_at=9", expect=75)
    assert not any(b"hunter2" in data for data in contents(clone / "outputs").values())

    shutil.rmtree(clone / ".git")
    python(clone, "mine.py", *OWN, "name=b", "stop_at=7", expect=75)
    edit(clone / "mine.py", "p = 0.5", "p = 0.4")
    assert "mine.py changed since the run's last launch" in python(clone, "mine.py", "resume=outputs/b", expect=2)


def test_secret_and_large_files_are_left_out_and_a_branch_still_reproduces_without_its_parent(clone):
    for name in (".env", "table.csv"):
        (clone / name).write_text("old\n")
    commit(clone)
    (clone / ".env").write_text("DB=hunter2\n")
    (clone / "table.csv").write_text("1,2,3\n" * 400_000)
    (clone / "env.sh").write_text(f"export WANDB_API_KEY={WORD}{WORD}\n")
    (clone / "lab/secrets.py").write_text("CODE = 'hunter2'\n")  # It must not hide Python's module of that name.
    (clone / "lab/squash.py").write_text(f"from torch.nn import GELU as Squash\npassword = '{WORD}!'\n")
    edit(clone / "lab/parts.py", "nn.Tanh()", "__import__('squash').Squash()")
    said = python(clone, "train.py", *OWN, "name=a", "stop_at=8", expect=75)
    files = contents(clone / "outputs/a")
    left_out = json.loads(files[clone / "outputs/a/code/left_out.json"])
    assert sorted(left_out) == [".env", "env.sh", "lab/secrets.py", "lab/squash.py", "table.csv"]
    assert "table.csv is too large" in said and ".env seems to hold a secret" in said
    with zipfile.ZipFile(io.BytesIO(files.pop(clone / "outputs/a/code/sources.zip"))) as archive:
        assert not [name for name in archive.namelist() if name.endswith(tuple(left_out))]
    assert not any(b"hunter2" in data for data in files.values())
    assert sum(map(len, files.values())) < 1_000_000

    python(clone, "train.py", "branch_from=outputs/a", "name=b", "optimizer.lr=0.001", "monitor.metric=val/accuracy")
    shutil.rmtree(clone / "outputs/a")
    assert "bit-identical" in reproduce(clone, "outputs/b")
    edit(clone / "lab/squash.py", "GELU", "ReLU")
    assert "lab/squash.py has changed" in reproduce(clone, "outputs/b", expect=2)
