"""A run outlives its machine, through `mirror=`, and a branch outlives its parent."""

import json
import os
import re
import resource
import shlex
import shutil
import signal
import sys

import pytest

import scaffold
from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder
from scaffold.mirror.fetch import fetch_run
from scaffold.mirror.mirror import mirror_of
from tests.conftest import Lab
from tests.harness import LAB, SCRIPTS, Process, assert_same_run, bits, contents, logged, status, until, weights

WORD = "hunter2"  # A file that spelled it as a password would be left out of each run's recorded code.


class Machine:
    """A working directory of its own, which shares only the folder `bucket` with the others."""

    def __init__(self, lab, name):
        self.path, self.bucket = lab.path / name, lab.path / "bucket"
        self.run = self.path / "outputs/a"
        self.path.mkdir()
        self.script = SCRIPTS / "with_lab_store.py"

    def start(self, *args, **env):
        return Process(self.script, *LAB, "name=a", f"mirror=lab://{self.bucket}", *args, cwd=self.path, env=env)

    def train(self, *args, expect=0, **env):
        return self.start(*args, **env).wait(expect).output

    def arrived(self):
        return [line.partition("/bucket/a/")[2] for line in (self.path / "arrived").read_text().splitlines()]


@pytest.fixture
def machines(lab):
    return [Machine(lab, name) for name in ("first", "second", "third")]


def steps_in(run):
    return sorted(int(path.parent.name[5:]) for path in run.glob("checkpoints/step_*/checkpoint.json"))


def safe_step(run):
    return status(run)["saved"] if (run / "status.json").exists() else 0


def test_the_same_command_goes_on_from_an_empty_disk_with_only_what_it_needs(lab, machines, reference):
    first, second, _ = machines
    args = "checkpoint.keep_every=4", "checkpoint.keep=1", "ema=0.9"
    said = first.train(*args, "stop_at=13", expect=75)
    assert f"resume=outputs/a mirror=lab://{first.bucket}" in said and "Warning" not in said
    assert status(first.run)["mirrored"] == 13
    best = status(first.run)["best"]["step"]
    assert steps_in(first.bucket / "a") == sorted({4, 8, 12, 13, best})
    order = first.arrived()
    assert order.index("checkpoints/step_00000013/checkpoint.json") > order.index("checkpoints/step_00000013/model.pt")

    process = second.start(*args, WAIT="14")
    until(lambda: (second.run / "launches/2").exists(), explain=lambda: process.output)
    assert steps_in(second.run) == sorted({13, best})
    (second.path / "go14").touch()
    assert "Warning" not in process.wait().output
    assert_same_run(second.run, reference(*args))
    assert status(second.run)["id"] == status(first.run)["id"]
    assert not [name for name in second.arrived() if name.startswith(("code/", "checkpoints/step_00000013"))]
    assert steps_in(first.bucket / "a") == steps_in(reference(*args))

    assert "already finished" in first.train(*args)  # The mirror is further on than this disk.
    assert_same_run(first.run, reference(*args))


def test_a_secret_is_not_uploaded_and_another_run_cannot_replace_the_mirror(lab, machines):
    first, second, third = machines
    assert "write ${oc.env:NAME}" in first.train("+data.note=hf_" + "A1" * 15, expect=2)
    assert contents(first.bucket) == {}
    first.train("stop_at=1", expect=75)
    third.train("mirror=null", "stop_at=2", expect=75)
    before = contents(first.bucket)
    assert f"{first.bucket}/a holds a different run: model.width" in second.train("model.width=8", expect=2)
    assert list(second.path.iterdir()) == []
    assert "holds another run than" in third.train(expect=2)
    assert "holds a single run" in second.train("-m", "seed=0,1", expect=2)
    assert contents(first.bucket) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.run.dir=memory://bucket/a", "hydra.run.dir must be a local path, not a URL. To keep"),
        ("writers.tensorboard.save_dir=gs://bucket/a", "use mirror=URL"),
        (f"mirror=sftp://me:{WORD}{WORD}@127.0.0.1/runs", "me:***@127.0.0.1/runs/a holds a credential"),
        ("mirror=/dev/null", "/dev/null/a"),
    ],
)
def test_a_wrong_place_is_named_before_the_first_step(lab, override, message):
    said = lab.train("name=a", override, expect=2).output
    assert message in said and "hunter2" not in said
    assert list(lab.path.iterdir()) == []


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        ("nosuch://bucket", "Protocol not known: nosuch"),
        ("s3:/bucket", "s3:/bucket/a needs two slashes"),
        ("{}/outputs", "leads to the run's own folder"),
        ("{}", "is not a run folder, and holds notes.txt"),
    ],
)
def test_a_wrong_mirror_is_named_when_it_is_opened(lab, mirror, message):
    (lab.path / "a").mkdir()
    (lab.path / "a/notes.txt").touch()
    with pytest.raises(Mistake, match=message):
        fetch_run(mirror_of(mirror.format(lab.path), lab["a"]), RunFolder(lab["a"]), check=print)
    assert [path.name for path in lab.path.rglob("*")] == ["a", "notes.txt"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(Mistake, match=r"gs://bucket/a needs an extra.*\[gcs\]"):
        scaffold.load_model("gs://bucket/a")


@pytest.mark.slow
def test_a_url_works_wherever_a_run_does_and_frozen_weights_go_once(lab, machines, reference):
    first = machines[0]
    args = "freeze=[blocks]", "checkpoint.frozen=once", "checkpoint.keep_every=8"
    first.train(*args, "stop_at=10", expect=75)
    url = f"file://{first.bucket}/a"
    lab.train(f"resume={url}", preset=())
    whole = reference(*args)
    assert_same_run(lab["a"], whole)
    assert len([name for name in first.arrived() if "frozen" in name]) == len(list(first.bucket.rglob("frozen*"))) == 1
    shutil.rmtree(lab.outputs)

    for address in (url, first.bucket / "a"):
        assert bits(scaffold.load_model(address).state_dict()) == bits(scaffold.load_model(whole).state_dict())
    lab.train(f"branch_from={url}/checkpoints/step_00000008", "name=b", f"mirror=file://{first.bucket}", preset=())
    assert_same_run(lab["b"], whole)
    assert status(first.bucket / "b")["parent"]["folder"] == url
    assert f"from {url}/checkpoints/step_" in lab.train(f"init_from={url}", "steps=0", "name=c").output
    assert status(lab["c"])["metrics"]["val/loss"] == status(whole)["best"]["val/loss"]
    rows = json.loads(lab.scaffold("runs", f"file://{first.bucket}", "--json").output)
    assert [(row["run"], row["status"]) for row in rows] == [(url, "finished"), (f"{url[:-1]}b", "finished")]
    assert f"{url} has no checkpoint 9" in lab.scaffold("eval", url, "--checkpoint", "9", expect=2).output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["12/model.pt", "12/checkpoint.json"])
def test_half_an_upload_is_never_taken_for_whole(machines, reference, name):
    first, second, _ = machines
    first.train("checkpoint.keep=1", "stop_at=8", expect=75)
    first.train("checkpoint.keep=1", "stop_at=12", KILL_AT=name, expect=-9)
    second.train("checkpoint.keep=1")
    assert status(second.run)["launches"][-1]["step"] in (8, 10)
    assert_same_run(second.run, reference(), unverified=[2, 3])


@pytest.mark.slow
def test_what_is_fetched_is_checked(machines, reference):
    first, second, third = machines
    first.train("stop_at=7", expect=75)
    first.train("stop_at=8", expect=75)
    flipped = first.bucket / "a/checkpoints/step_00000008/model.pt"
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"x")
    assert "step 8 is left out: model.pt does not match" in second.train()
    assert_same_run(second.run, reference())
    for path in first.bucket.glob("a/checkpoints/*/training.pt"):
        path.write_bytes(b"")
    assert "No checkpoint of" in third.train(expect=2)


@pytest.mark.slow
def test_a_store_that_falls_behind_gets_the_newest_the_best_and_the_milestones(machines, reference):
    first, second, _ = machines
    args = "steps=60", "every.save=1", "checkpoint.keep=1", "checkpoint.keep_every=25"
    first.train(*args, DELAY=0.1)
    assert len([name for name in first.arrived() if name.endswith("model.pt")]) < 20
    assert steps_in(first.bucket / "a") == steps_in(first.run) != [60]
    second.train(*args)
    assert_same_run(second.run, first.run)


@pytest.mark.slow
@pytest.mark.parametrize("end", [["stop_at=13"], []])
def test_a_last_upload_that_fails_is_reported_and_the_next_launch_repeats_it(machines, end):
    first = machines[0]
    impatient = first.path / "impatient.py"
    impatient.write_text(
        "import runpy, scaffold.base.client\n"
        "scaffold.base.client.PATIENCE_SECONDS = 0.5\n"
        f"runpy.run_path({str(first.script)!r})\n"
    )
    first.script = impatient
    process = first.start(*end, WAIT="10")
    until(lambda: safe_step(first.bucket / "a") == 8 == status(first.run).get("mirrored"))
    (first.path / "outage").touch()
    (first.path / "go10").touch()
    said = process.wait(75 if end else 1).output
    assert "The last upload failed, and the mirror has step 8" in said and "the store is down" in said
    assert "Traceback" not in said
    (first.path / "outage").unlink()
    first.train()
    assert (status(first.bucket / "a")["status"], status(first.run)["mirrored"]) == ("finished", 20)


@pytest.mark.slow
def test_a_replaced_job_stops_writing(machines, reference):
    first, second, _ = machines
    old = first.start(WAIT="10")
    until(lambda: safe_step(first.bucket / "a") == 8)
    second.train()
    before = contents(first.bucket)
    (first.path / "go10").touch()
    assert old.wait().output.count("a newer launch") == 1
    assert contents(first.bucket) == before
    assert_same_run(second.run, reference(), unverified=[2])


@pytest.mark.slow
def test_a_replaced_job_fails_if_its_end_is_in_no_mirror(machines):
    first, second, _ = machines
    old = first.start(WAIT="10")
    until(lambda: safe_step(first.bucket / "a") == 8)
    second.train("stop_at=13", expect=75)
    (first.path / "go10").touch()
    assert "The run is finished, but only on this disk" in old.wait(1).output
    assert status(first.bucket / "a")["step"] == 13


@pytest.mark.slow
def test_copies_that_have_diverged_stay_as_they_are_and_each_can_be_continued(lab, machines):
    bucket = machines[0].bucket / "a"
    resume = "resume=outputs/a", "mirror=../bucket"
    first, second = (Lab(machine.path) for machine in machines[:2])
    first.train("name=a", "mirror=../bucket", "checkpoint.keep_every=4", "stop_at=4", expect=75)
    first.resume("a", "mirror=null", "stop_at=9", expect=75)
    second.train(*resume, "optimizer.lr=0.001", "stop_at=13", preset=(), expect=75)
    before = contents(bucket), contents(first["a"])
    said = first.train(*resume, preset=(), expect=2).output
    assert (contents(bucket), contents(first["a"])) == before
    assert "disk went on to step 9." in said and "mirror went on to step 13 with optimizer.lr=0.001" in said

    for command in re.findall("launch with: (.*)", said):
        first.train(*shlex.split(command), preset=())
    second.resume("a", "mirror=null")
    assert bits(weights(first["a-mirrored"])) == bits(weights(second["a"])) != bits(weights(first["a"]))
    assert contents(bucket) == before[0]


@pytest.mark.slow
@pytest.mark.parametrize("mirrors_step", [7, 13])
def test_of_two_copies_that_did_the_same_steps_the_one_that_is_further_on_continues(machines, reference, mirrors_step):
    first, second, third = machines
    keep = "checkpoint.keep_every=3"
    first.train(keep, "stop_at=4", expect=75)
    first.train(keep, "mirror=null", "stop_at=9", expect=75)
    second.train(keep, f"stop_at={mirrors_step}", expect=75)
    first.train(keep, "stop_at=14", expect=75)
    assert status(first.run)["launches"][-1]["step"] == max(mirrors_step, 9)
    third.train(keep)
    assert_same_run(third.run, reference(keep))
    Lab(third.path).train(f"branch_from={first.bucket}/a/checkpoints/step_00000006", "name=b", "mirror=null", preset=())
    assert logged(third.run.with_name("b")) == logged(reference(keep))


@pytest.mark.slow
def test_a_mirror_without_its_status_is_continued_and_one_without_any_record_is_left_alone(machines, reference):
    first, second, third = machines
    keep = "checkpoint.keep_every=4"
    first.train(keep, "stop_at=13", expect=75)
    (first.bucket / "a/status.json").unlink()
    second.train(keep)
    assert_same_run(second.run, reference(keep))
    assert set(steps_in(first.bucket / "a")) >= {4, 8, 12, 16, 20}

    (first.bucket / "a/status.json").unlink()
    shutil.rmtree(first.bucket / "a/launches")
    before = contents(first.bucket)
    assert "no record of the run" in third.train(keep, expect=2)
    assert contents(first.bucket) == before


@pytest.mark.slow
def test_the_users_files_arrive_and_come_back_and_a_run_named_under_this_one_is_left_alone(machines):
    first, second, _ = machines
    first.train("stop_at=4", expect=75)
    first.train("name=a/inner", "mirror=null", "stop_at=2", expect=75)
    names = "notes.txt", ".hidden", "x.tmp", "checkpoints/head.pt", "checkpoints/step_00000004/extra/export.bin"
    for text in ("old", "new"):  # The size stays the same.
        for name in names:
            (first.run / name).parent.mkdir(exist_ok=True)
            (first.run / name).write_text(text)
        first.train("stop_at=4", expect=75)
    assert not (first.bucket / "a/inner").exists()

    first.train("name=a/inner", "stop_at=3", expect=75)
    inner = contents(first.bucket / "a/inner")
    second.train("stop_at=5", expect=75)
    assert [(second.run / name).read_text() for name in names] == ["new"] * len(names)
    assert not (second.run / "inner").exists() and contents(first.bucket / "a/inner") == inner


@pytest.mark.slow
def test_repeating_a_finished_run_mends_the_mirror_but_never_with_a_damaged_file(machines):
    first = machines[0]
    first.train()
    name = "checkpoints/step_00000020/model.pt"
    whole = (first.run / name).read_bytes()
    os.truncate(first.bucket / "a" / name, 100)
    first.train()
    assert (first.bucket / "a" / name).read_bytes() == whole
    os.truncate(first.run / name, 100)
    first.train()
    assert (first.bucket / "a" / name).read_bytes() == whole


def test_a_copy_of_a_run_uploads_only_where_its_new_owner_asks(lab):
    lab.train("name=a", "mirror=bucket", "stop_at=4", expect=75)
    shutil.copytree(lab["a"], lab.path / "download", symlinks=True)
    before = contents(lab.path / "bucket")
    for stop_at in (5, 6):
        lab.train("branch_from=download", "name=mine", f"stop_at={stop_at}", preset=(), expect=75)
    assert "Add mirror=null" in lab.train("resume=download", preset=(), expect=2).output
    assert contents(lab.path / "bucket") == before
    lab.train("branch_from=outputs/a", "name=own", "stop_at=5", preset=(), expect=75)
    assert status(lab.path / "bucket/own")["mirrored"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("launch", ["-m seed=0,1 steps=2", "distributed.nproc=2 batch.workers=1"])
def test_no_process_that_trains_or_forks_opens_the_stores_client(machines, launch):
    first = machines[0]
    for stop_at in (1, 2):
        first.train(*launch.split(), f"stop_at={stop_at}", expect=None)
    assert status(next(first.bucket.rglob("status.json")).parent)["mirrored"] == 2
    assert not (first.path / "client_was_forked").exists()


@pytest.mark.slow
def test_another_sweep_cannot_replace_the_mirror(machines):
    first, second, third = machines
    first.train("-m", "steps=1", "seed=0,1")
    before = contents(first.bucket)
    for machine, grid in ((second, "seed=0,1"), (third, "model.width=4,8")):  # with jobs of the same names, or none
        machine.train("-m", "steps=2", grid, "mirror=null")
        assert "holds another sweep than" in machine.train("-m", "steps=2", grid, expect=2)
    assert contents(first.bucket) == before


@pytest.mark.slow
def test_a_failure_reaches_the_mirror_and_so_does_a_finished_run_that_had_none(lab, machines):
    first, second, _ = machines
    first.train(TRIP="raise@7", expect=1)
    assert status(first.bucket / "a")["error"] == "KeyError: 'tripped'"
    assert "Traceback" in (first.bucket / "a/train.log").read_text()
    second.train("name=b", "mirror=null")
    second.train("name=b")
    assert bits(scaffold.load_model(f"file://{first.bucket}/b").state_dict()) == bits(
        scaffold.load_model(second.run.with_name("b")).state_dict()
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_several_processes_go_on_from_an_empty_disk(machines, reference, layout):
    first, second, _ = machines
    args = f"distributed={layout}", "distributed.nproc=2"
    first.train(*args, "stop_at=7", expect=75)
    second.train(*args)
    assert_same_run(second.run, reference(*args))
    loaded = scaffold.load_model(f"file://{first.bucket}/a", "latest").state_dict()
    assert bits(dict(sorted(loaded.items()))) == bits(dict(sorted(weights(second.run).items())))


@pytest.mark.slow
def test_a_sweep_goes_on_from_an_empty_disk_and_ranks_the_jobs_that_it_no_longer_names(machines, reference):
    first, second, _ = machines
    first.train("-m", "seed=0,1", TRIP="SIGTERM@7", TRIP_SEED=1, expect=128 + signal.SIGTERM)
    assert "3 finished" in second.train("-m", "seed=1,2")
    [job] = second.run.glob("seed-1_*")
    assert_same_run(job, reference("seed=1"))
    assert [launch["step"] for launch in status(job)["launches"]] == [0, 7]
    assert (first.bucket / "a/summary.csv").read_text().count("finished") == 3


@pytest.mark.slow
def test_the_trackers_go_on_with_the_same_run(lab, machines):
    mlflow = pytest.importorskip("mlflow")
    first, second, _ = machines
    uri = f"sqlite:///{lab.path}/mlflow.db"
    args = "writers=[mlflow,wandb]", f"writers.mlflow.uri={uri}", "writers.wandb.mode=offline"
    first.train(*args, "stop_at=7", expect=75)
    second.train(*args)
    [run] = mlflow.MlflowClient(uri).search_runs(["1"])
    assert run.info.status == "FINISHED"
    assert {path.name.split("-")[-1] for path in second.run.glob("wandb/offline-run-*")} == {status(first.run)["id"]}


@pytest.mark.parametrize("fate", ["deleted", pytest.param("trained on", marks=pytest.mark.slow)])
def test_a_branch_outlives_its_parent(lab, reference, fate):
    lab.train("name=a", "stop_at=6", expect=75)
    branch = "branch_from=outputs/a", "name=b${seed}", "data.noise=0.1", "+optimizer.eps=1e-8"
    lab.train(*branch, "stop_at=9", preset=(), expect=75)
    shutil.rmtree(lab["a"]) if fate == "deleted" else lab.resume("a", "steps=24", "optimizer.lr=0.1")
    assert "data.noise" in lab.train(*branch, "data.noise=0.3", preset=(), expect=2).output
    lab.train(*branch, preset=())
    assert_same_run(lab["b0"], reference())


@pytest.mark.slow
def test_a_sweep_of_branches_outlives_its_parent_and_its_disk(lab):
    lab.train("name=a", "stop_at=6", expect=75)
    sweep = "-m", "branch_from=outputs/a", "name=s", "mirror=bucket", "optimizer.lr=0.01,0.02"
    lab.train(*sweep, "stop_at=9", preset=(), expect=75)
    shutil.rmtree(lab.outputs)
    lab.train(*sweep, preset=())
    assert [[launch["step"] for launch in status(job)["launches"]] for job in lab.runs()] == [[0, 6, 9]] * 2


def test_a_full_disk_and_a_folder_that_cannot_be_written_get_a_message(lab, reference):
    script = lab.path / "small_disk.py"
    limit = f"resource.setrlimit({resource.RLIMIT_FSIZE}, (4_000, 4_000))"
    script.write_text(f"import resource, runpy\n{limit}\nrunpy.run_module('train', run_name='__main__')")
    said = Process(script, f"branch_from={reference()}", "name=b", cwd=lab.path).wait(2).output
    assert "Could not copy" in said and "File too large" in said and "Traceback" not in said
    assert not lab.outputs.exists()
    said = lab.train("hydra.run.dir=/sys/kernel", expect=2).output  # Not even root may write there.
    assert said.startswith("Cannot write in /sys/kernel") or said.startswith("Cannot make")
