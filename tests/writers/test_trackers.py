import json
import os
import secrets
import shutil
import signal
import socket
import sys

import pytest

from scaffold.writers import LocalWriter, RunInfo, Writers
from tests.harness import contents, logged, status, until

pytestmark = pytest.mark.slow


@pytest.fixture
def mlflow():
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    return pytest.importorskip("mlflow")


def losses(folder):
    return [row for row in logged(folder) if row[1] == "train/loss"]


def test_mlflow_keeps_one_run_with_each_step_once_and_a_copy_is_another_run(lab, mlflow):
    args = "name=a", "writers=[local,mlflow]"
    lab.train(*args, TRIP="SIGKILL@11", expect=-9)
    shutil.copytree(lab["a"], lab["copy"], symlinks=True)
    assert "failed" not in lab.train(*args).output
    lab.resume("copy", TRIP="raise@14", expect=1)

    client = mlflow.MlflowClient(f"sqlite:///{lab.outputs}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("scaffold").experiment_id])
    copy, original = sorted(runs, key=lambda run: run.info.run_name, reverse=True)

    def history(run):
        points = client.get_metric_history(run.info.run_id, "train/loss")
        return sorted((point.step, point.key, point.value) for point in points)

    assert history(original) == losses(lab["a"])
    assert (original.info.status, original.data.params["optimizer.lr"]) == ("FINISHED", "0.02")
    assert len(client.list_artifacts(original.info.run_id, "images/val/picture")) == 4
    resumed_after = status(lab["copy"])["launches"][-1]["step"]
    assert [step for step, _, _ in history(copy)] == [step for step in (3, 6, 9, 12) if step > resumed_after]
    assert (copy.info.run_name, copy.info.status) == ("copy", "FAILED")

    from scaffold.writers.mlflow import MlflowWriter

    with MlflowWriter(client.tracking_uri) as paused:  # It is closed with neither `finish` nor `fail`.
        paused.start(RunInfo("paused", lab["paused"], config={}, sizes={}, step=0, steps=20))
    assert client.get_run(paused.id).info.status == "KILLED"


def test_a_tracker_that_fails_warns_and_the_other_writers_go_on(tmp_path, mlflow, caplog):
    from scaffold.writers.mlflow import MlflowWriter

    with Writers([MlflowWriter("unknown-scheme://store"), LocalWriter(tmp_path)]) as writers:
        writers.start(RunInfo("id", tmp_path, config={}, sizes={}, step=0, steps=1))
        writers.write_scalar("a", 1, 1)
    assert caplog.text.count("MlflowWriter failed") == 1
    assert logged(tmp_path) == [(1, "a", 1)]


def test_wandb_keeps_one_run_across_a_resume_and_a_copy_is_another_run(lab):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    def launches(name):
        for path in sorted(lab[name].glob("wandb/offline-run-*/*.wandb")):
            yield path.stem, list(map(Record.FromString, leveldb_records(path.read_bytes())))

    def endings(name):
        for run, records in launches(name):
            [code] = [record.exit.exit_code for record in records if record.HasField("exit")]
            yield run, code, any(record.HasField("preempting") for record in records)

    args = "name=a", "writers=[local,wandb]", "writers.wandb.mode=offline"
    options = {"cold": True, "HOME": lab.path}
    assert "failed" not in lab.train(*args, "stop_at=10", expect=75, **options).output
    shutil.copytree(lab["a"], lab["copy"], symlinks=True)
    assert "failed" not in lab.train(*args, **options).output
    lab.resume("copy", TRIP="raise@14", expect=1, **options)

    original, copy = (f"run-{status(lab[name])['id']}" for name in ("a", "copy"))
    assert original != copy
    assert list(endings("a")) == [(original, 1, True), (original, 0, False)]
    assert list(endings("copy")) == [(original, 1, True), (copy, 1, False)]
    rows = [
        {item.key or ".".join(item.nested_key): item.value_json for item in record.history.item}
        for _, records in launches("a")
        for record in records
    ]
    sent = [(int(row["step"]), "train/loss", json.loads(row["train/loss"])) for row in rows if "train/loss" in row]
    assert sent == losses(lab["a"])


def test_no_tracker_gets_a_secret_from_the_command_line(tmp_path, mlflow, monkeypatch):
    wandb = pytest.importorskip("wandb")
    from scaffold.writers.mlflow import MlflowWriter
    from scaffold.writers.wandb import WandbWriter

    keys = [secrets.token_hex(20) for _ in range(4)]
    command = ["train.py", "model.width=123", f"+data.api_key={keys[0]},{keys[1]}", f"+data.url=s3://me:{keys[2]}@x"]
    command += ["--password", keys[3]]
    monkeypatch.setattr(sys, "argv", list(command))
    monkeypatch.setenv("WANDB_MODE", "offline")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))

    for writer in (WandbWriter(tmp_path), MlflowWriter(f"sqlite:///{tmp_path}/mlflow.db")):
        with writer:
            writer.start(RunInfo("id", tmp_path, config={}, sizes={}, step=0, steps=1))
            assert sys.argv == command
            writer.add_scalars({"loss": 1.0}, 1)
    wandb.teardown()

    stored = b"".join(contents(tmp_path).values())
    assert b"model.width=123" in stored and b"s3://me:***@x" in stored
    assert [key for key in keys if key.encode() in stored] == []


def mlflow_runs(mlflow, uri):
    """Each run of the store, with its curve of the training loss."""
    client = mlflow.MlflowClient(uri)
    for run in client.search_runs([client.get_experiment_by_name("scaffold").experiment_id]):
        points = client.get_metric_history(run.info.run_id, "train/loss")
        yield run, sorted((point.step, point.key, point.value) for point in points)


@pytest.mark.parametrize("killed_at", [4, 11])  # before the first save, and after it
def test_mlflow_shows_no_value_of_an_attempt_that_was_corrected(lab, mlflow, killed_at):
    lab.train("name=a", "writers=[local,mlflow]", "every.eval=20", TRIP=f"raise@{killed_at}", expect=1)
    lab.resume("a", "optimizer.lr=0.001")
    [(run, curve)] = mlflow_runs(mlflow, f"sqlite:///{lab.outputs}/mlflow.db")
    assert (run.data.params["optimizer.lr"], curve) == ("0.001", losses(lab["a"]))


def test_every_job_of_a_first_parallel_sweep_reaches_mlflow(lab, mlflow):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    lab.train("-m", "name=a", "writers=[local,mlflow]", "launcher=joblib", "seed=0,1", "steps=3", cold=True)
    curves = [curve for _, curve in mlflow_runs(mlflow, f"sqlite:///{lab.outputs}/mlflow.db")]
    assert sorted(curves) == sorted(map(losses, lab.runs())) and len(curves) == 2


def test_a_silent_mlflow_server_holds_nothing_up_and_a_repeated_command_sends_the_curve(lab, mlflow):
    args = "name=a", "writers=[local,mlflow]"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        said = lab.train(*args, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{silent.getsockname()[1]}").output
    assert said.count("MlflowWriter failed") == 1
    assert "already finished" in lab.train(*args).output
    [(run, curve)] = mlflow_runs(mlflow, f"sqlite:///{lab.outputs}/mlflow.db")
    assert (run.info.status, curve) == ("FINISHED", losses(lab["a"]))


def test_offline_wandb_gets_the_points_of_a_launch_that_was_killed(lab):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    args = "name=a", "writers=[local,wandb]", "writers.wandb.mode=offline"
    killed = lab.start(*args, WAIT="11", cold=True, HOME=lab.path)
    until(lambda: (lab["a"] / "status.json").exists() and status(lab["a"]).get("saved", 0) >= 8, 200)
    killed.send(signal.SIGKILL, group=True)
    killed.wait(-9)
    lab.train(*args, cold=True, HOME=lab.path)
    sent = set()
    for path in lab["a"].glob("wandb/offline-run-*/*.wandb"):
        for record in map(Record.FromString, leveldb_records(path.read_bytes())):
            row = {item.key or ".".join(item.nested_key): item.value_json for item in record.history.item}
            if "train/loss" in row:
                sent.add((int(row["step"]), "train/loss", json.loads(row["train/loss"])))
    assert sorted(sent) == losses(lab["a"])


def leveldb_records(data):
    """wandb's offline file: a 7-byte header, then records in LevelDB's log format."""
    at, record = 7, b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += -at % 32768
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):  # whole, or the last fragment
            yield record
            record = b""
