"""The user edits the code while a run waits, runs or is queued."""

import shutil
import socket
import subprocess
import sys

import pytest

from tests.harness import LAB, ROOT, TRAIN, Process, assert_same_run, contents, logged, status, until, weights

MINE = """
import torch
from parts import Tripwire

SCALE = 1.0

class Mine(Tripwire):
    def forward(self, batch):
        values = super().forward(batch)
        return values | {"loss": values["loss"] * SCALE}
"""
TASK = "task._target_=mine.Mine"
FIRST, REQUEUED = {"SLURM_JOB_ID": 7}, {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}
KEY = f"made-up-{11**9:x}"  # Computed, so that this file holds no secret.


def edit(path, old="SCALE = 1.0", new="SCALE = 3.00"):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def mine(lab):
    (lab.path / "mine.py").write_text(MINE)
    return lab.path / "mine.py"


@pytest.fixture
def paused(lab, mine):
    lab.train("name=a", TASK, "stop_at=7", expect=75)
    return lab["a"]


def test_an_edit_that_changes_a_step_leaves_the_run_untouched_until_the_user_chooses(lab, mine, paused, reference):
    edit(mine)
    before = contents(paused)
    said = lab.train("name=a", TASK, expect=2).output
    assert all(words in said for words in ("mine.py changed", "step 8", "code=recorded", "code=current", "name"))
    assert contents(paused) == before

    assert "Running the recorded code" in lab.train("name=a", TASK, "code=Recorded").output
    assert_same_run(paused, reference())
    assert "3.00" in mine.read_text()
    assert [launch["code"] for launch in status(paused)["launches"]] == ["code", "code"]
    assert "The code has changed since, in" in lab.train("name=a", TASK).output


def test_a_harmless_edit_is_recorded_and_a_requeue_then_runs_it(lab, mine, paused, reference):
    edit(mine, "* SCALE", "/ SCALE")
    lab.train("name=a", TASK, "stop_at=11", expect=75)
    assert [launch["code"] for launch in status(paused)["launches"]] == ["code", "launches/2/code"]
    said = lab.train("name=a", TASK, **REQUEUED).output
    assert "recorded code" not in said and not (paused / "launches/3/code").exists()
    assert_same_run(paused, reference())
    assert "steps changed" not in lab.scaffold("table", "outputs").output


def test_what_is_logged_before_the_redone_step_is_written_once_an_edit_has_passed(lab, mine, reference):
    lab.train("name=a", TASK, TRIP="SIGTERM@10:eval", expect=143)
    (lab["a"] / "checkpoints/latest/next_step.json").unlink(missing_ok=True)
    edit(mine, "* SCALE", "/ SCALE")
    before = contents(lab["a"])
    assert "no known step" in lab.train("name=a", TASK, expect=2).output
    assert contents(lab["a"]) == before
    lab.train("name=a", TASK, "code=current")
    assert_same_run(lab["a"], reference(), unverified=[2])


def test_without_a_known_step_only_an_edit_of_imported_code_that_no_setting_explains_is_asked_about(lab, mine):
    (lab.path / "plots.py").write_text("")
    edit(mine, "import torch", "import torch  # See plots.")
    lab.train("name=a", TASK, "steps=4")
    (lab.path / "plots.py").write_text("print()")
    lab.resume("a", "steps=6")
    edit(mine)
    assert "no known step" in lab.resume("a", "steps=8", expect=2).output
    lab.resume("a", "steps=8", "clip_norm=1")
    assert [launch.get("edited") for launch in status(lab["a"])["launches"]] == [[], [], [str(mine)]]


def test_a_run_with_changed_steps_is_set_apart_and_is_never_the_best(lab, mine):
    sweep = "-m", "name=s", TASK, "steps=10"
    lab.train(*sweep, "seed=0,1", TRIP="SIGTERM@3", TRIP_SEED=1, expect=143)
    edit(mine, "SCALE = 1.0", "SCALE = 0.01")
    assert "code=current" in lab.train(*sweep, "seed=0,1,2", expect=2).output
    assert len(lab.runs()) == 2

    said = lab.train(*sweep, "seed=0,1", "code=current").output
    clean, changed = lab.runs()
    assert status(changed)["best"]["val/loss"] < status(clean)["best"]["val/loss"]
    assert f"Best checkpoint: {clean}" in said and "after step 3" in said and "±" not in said.rsplit("Job", 1)[1]


def test_a_branch_may_begin_with_an_edit(lab, mine, paused):
    edit(mine)
    lab.train("branch_from=outputs/a", "name=b", preset=())
    assert status(lab["b"])["launches"][-1]["edited"] == [str(mine)]


STATEFUL = """
import collections, dataclasses, sys
sys.path.append(LAB_FOLDER)
from parts import Tripwire
from scaffold.launch import launch

Pair = collections.namedtuple("Pair", "reward cost")
CALLS = 0

@dataclasses.dataclass
class Item:
    weight: int = 0

class Agent(Tripwire):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.pairs, self.items, self.count, self.limit = [], [], 0, 99

    def train_step(self, batch):
        global CALLS
        CALLS += 1
        self.count = min(self.count + 1, self.limit)
        self.pairs.append(Pair(reward=1, cost=0))
        self.items.append(Item(1))
        return super().train_step(batch)

def train(run):
    task, _ = run.start()
    total = 0
    for step, batch in run.steps():
        loss = len(task.step(batch))
        total += 1
    sums = sum(pair.reward for pair in task.pairs), sum(item.weight for item in task.items)
    print("counts", total, CALLS, task.count, *sums)

launch(train)
"""


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("Item", "Entry", False),
        (".count", ".updates", False),
        ("reward cost", "cost reward", False),
        ("weight", "size", False),
        ("total", "steps_done", False),
        ("CALLS", "STEPS", False),
        ("reward", "gain", True),
        ("limit", "most", True),
        ("loss = ", "value = ", True),
    ],
)
def test_a_renaming_stops_the_resume_if_and_only_if_saved_state_no_longer_fits(lab, old, new, fits):
    script = lab.path / "agent.py"
    command = script, *LAB, "name=a", "steps=6", "task._target_=__main__.Agent"
    script.write_text(STATEFUL.replace("LAB_FOLDER", repr(str(ROOT / "tests/lab"))))
    Process(*command, "stop_at=3", cwd=lab.path).wait(75)
    edit(script, old, new)
    before = contents(lab["a"])
    said = Process(*command, cwd=lab.path).wait(0 if fits else 2).output
    if fits:
        assert "counts 6 6 6 6 6" in said
    else:
        assert "agent.py changed" in said and "no longer fits" in said and "code=recorded" in said
        assert contents(lab["a"]) == before


def test_a_module_that_is_imported_late_is_the_one_from_the_launch(lab, mine, reference):
    (lab.path / "late.py").write_text("FACTOR = 1.0\n")
    edit(mine, "* SCALE", "* (__import__('late').FACTOR if self.clock.at >= 9 else 1.0)")
    run = lab.start("name=a", TASK, WAIT=6)
    until(lambda: (lab["a"] / "checkpoints/latest").exists(), explain=lambda: run.output)
    (lab.path / "late.py").write_text("FACTOR = 50.0\n")
    (lab.path / "go6").touch()
    run.wait()
    assert_same_run(lab["a"], reference())


def test_a_requeue_ignores_edits_of_the_script_the_config_and_deleted_modules(lab, mine, reference):
    script, conf = lab.path / "train.py", lab.path / "conf/experiment/own.yaml"
    shutil.copy(TRAIN, script)
    conf.parent.mkdir(parents=True)
    (lab.path / "factor.txt").write_text("1.0")
    edit(mine, "SCALE = 1.0", "SCALE = float(open('factor.txt').read())")
    lab_file = (ROOT / "tests/lab/conf/experiment/lab.yaml").read_text()
    conf.write_text(f"{lab_file}name: first\n")
    for group in ("task", "model", "data"):
        shutil.copytree(ROOT / "tests/lab/conf" / group, lab.path / "conf" / group)
    shutil.copy(ROOT / "tests/lab/parts.py", lab.path)

    command = script, "--config-dir", "conf", "experiment=own", TASK
    Process(*command, cwd=lab.path, env=FIRST | {"TRIP": "SIGTERM@7"}).wait(143)
    edit(script, "run.track(task.step(batch))", "pass")
    conf.write_text("name: [not YAML")
    mine.unlink()
    shutil.rmtree(lab.path / "conf/model")
    Process(*command, cwd=lab.path, env=REQUEUED).wait()
    assert_same_run(lab["first"], reference())
    assert not mine.exists()


def test_code_current_holds_for_one_launch_and_not_for_its_requeue(lab, mine, paused):
    shutil.copytree(paused, lab["b"], symlinks=True)
    edit(mine)
    lab.resume("b", "code=current")
    lab.train("name=a", TASK, "code=current", TRIP="SIGTERM@11", **FIRST, expect=143)
    edit(mine, "3.00", "7.000")
    lab.train("name=a", TASK, "code=current", **REQUEUED)
    assert logged(lab["a"]) == logged(lab["b"])


def test_a_file_with_a_secret_is_taken_from_the_disk_only_while_it_is_unchanged(lab, mine, reference):
    (lab.path / "keys.py").write_text(f"api_key = '{KEY}'\n")
    edit(mine, "import torch", "import keys")
    lab.train("name=a", TASK, "stop_at=7", expect=75)
    archive = subprocess.check_output([sys.executable, "-m", "zipfile", "-l", lab["a"] / "code/sources.zip"], text=True)
    assert "/mine.py" in archive and "/keys.py" not in archive

    edit(mine)
    edit(lab.path / "keys.py", "made-up", "rotated")
    said = lab.train("name=a", TASK, **REQUEUED, expect=2).output
    assert "keys.py has changed" in said and "Traceback" not in said
    edit(lab.path / "keys.py", "rotated", "made-up")
    lab.train("name=a", TASK, SLURM_JOB_ID=8, SLURM_RESTART_COUNT=1)
    assert_same_run(lab["a"], reference())


def test_a_damaged_record_is_named(lab, mine, paused):
    edit(mine)
    (paused / "code/sources.zip").write_bytes(b"PK")
    assert "sources.zip is missing or damaged" in lab.train("name=a", TASK, "code=recorded", expect=2).output


def test_another_project_does_not_take_over_a_mirrored_run_but_a_requeue_on_a_new_disk_does(lab, mine, reference):
    arguments = "name=a", TASK, f"mirror={lab.path / 'mirror'}"
    lab.train(*arguments, "stop_at=7", expect=75)
    other = lab.path / "other"
    other.mkdir()
    (other / "mine.py").write_text(f"{MINE}\nOTHER = True\n")
    before = contents(lab.path / "mirror")
    assert "another project" in Process(TRAIN, *LAB, *arguments, cwd=other).wait(2).output
    assert contents(lab.path / "mirror") == before and not (other / "outputs").exists()

    shutil.rmtree(lab.outputs)
    edit(mine)
    lab.train(*arguments, **REQUEUED)
    assert_same_run(lab["a"], reference())


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_every_job_of_a_sweep_runs_the_code_of_its_launch(lab, mine, reference, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    options = ["hydra.launcher.n_jobs=2"] if launcher == "joblib" else []
    sweep = lab.start("-m", "name=s", TASK, "seed=0,1,2", f"hydra/launcher={launcher}", *options, cold=True)
    until(lambda: list(lab["s"].glob(".code/*/sources.zip")), explain=lambda: sweep.output)
    mine.write_text("This is no Python.")  # No worker has imported it yet.
    sweep.wait()
    for seed, run in enumerate(lab.runs()):
        assert_same_run(run, reference(f"seed={seed}"))
    assert len({(run / "code/sources.zip").stat().st_ino for run in lab.runs()}) == 1


@pytest.mark.slow
def test_a_spawned_process_gets_the_code_of_the_launch(lab):
    script = lab.path / "spawning.py"
    script.write_text(
        "import multiprocessing, pathlib\nfrom scaffold.launch import launch\n"
        "def answer():\n    import late\n    return 'old', late.WORD\n"
        "def train(run):\n    run.start()\n"
        "    for path in (pathlib.Path(__file__), pathlib.Path('late.py')):\n"
        "        path.write_text(path.read_text().replace('o' + 'ld', 'newer'))\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n        print(pool.apply(answer))\n"
        "if __name__ == '__main__':\n    launch(train)\n"
    )
    (lab.path / "late.py").write_text("WORD = 'old'\n")
    assert "('old', 'old')" in Process(script, *LAB, "steps=0", cwd=lab.path, cold=True).wait().output


@pytest.mark.slow
def test_a_torchrun_restart_runs_the_recorded_code_on_every_rank(lab, mine, reference):
    flags = "--standalone --nproc-per-node=2 --max-restarts=1"
    job = lab.torchrun(flags, TASK, TRIP="SIGKILL@10#1", ONCE="once", WAIT=6)
    until(lambda: list(lab.outputs.glob("*/*/checkpoints/latest")), explain=lambda: job.output)
    edit(mine)
    (lab.path / "go6").touch()
    job.wait()
    [run] = lab.runs()
    assert len(status(run)["launches"]) == 2
    assert_same_run(run, reference("distributed.nproc=2"))


@pytest.mark.slow
def test_a_node_with_another_checkout_runs_the_code_of_rank_0(lab, mine, reference, free_port):
    stale = lab.path / "stale"
    stale.mkdir()
    (stale / "mine.py").write_text(MINE.replace("1.0", "3.0"))
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port}
    ranks = [
        Process(TRAIN, *LAB, "name=a", TASK, cwd=folder, env=shared | {"RANK": rank})
        for rank, folder in enumerate((lab.path, stale))
    ]
    for rank in ranks:
        rank.wait()
    assert_same_run(lab["a"], reference("distributed.nproc=2"))


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_a_new_project_keeps_its_code_after_the_commit_is_gone_and_the_folder_has_moved(lab):
    lab.scaffold("new", "project")
    project = lab.path / "project"

    def git(*arguments):
        identity = "-c", "user.name=t", "-c", "user.email=t@example.org"
        subprocess.run(["git", *identity, *arguments], cwd=project, check=True, capture_output=True)

    def train(*arguments, expect=0, **env):
        return Process("train.py", "steps=8", *arguments, cwd=project, env=env, cold=True).wait(expect)

    git("init")
    git("add", "-A")
    git("commit", "-m", "first")
    train("name=straight")
    train("name=a", "stop_at=3", expect=75)
    for path in project.glob("*/*.py"):
        path.write_text("raise NotImplementedError\n")
    git("commit", "--all", "--amend", "-m", "other")
    git("reflog", "expire", "--expire=now", "--all")
    git("gc", "--prune=now")
    project = project.rename(lab.path / "moved")

    assert "Running the recorded code" in train("name=a", **REQUEUED).output
    ours, straight = (weights(project / "outputs" / name) for name in ("a", "straight"))
    assert all(ours[name].equal(straight[name]) for name in straight)
    said = Process("-m", "scaffold", "reproduce", "outputs/a", cwd=project).wait().output
    assert "bit-identical" in said and "working tree differs" in said
