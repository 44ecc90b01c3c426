import json
import os
import shutil

import pytest

from tests.harness import logged, status

pytestmark = pytest.mark.slow


def test_mlflow_keeps_one_run_with_each_step_once(lab):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    mlflow = pytest.importorskip("mlflow")
    lab.train("name=a", "writers=[local,mlflow]", TRIP="SIGKILL@11", expect=-9)
    assert "failed" not in lab.train("name=a", "writers=[local,mlflow]").output
    client = mlflow.MlflowClient(f"sqlite:///{lab.outputs}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("scaffold").experiment_id])
    history = sorted(
        (each.step, each.key, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss")
    )
    assert history == [row for row in logged(lab["a"]) if row[1] == "train/loss"]
    assert (run.info.status, run.data.params["optimizer.lr"]) == ("FINISHED", "0.02")
    assert len(client.list_artifacts(run.info.run_id, "images/val/picture")) == 4


def test_in_mlflow_a_copy_is_another_run_and_a_failure_shows(lab):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    mlflow = pytest.importorskip("mlflow")
    lab.train("name=a", "writers=[local,mlflow]", "stop_at=8", expect=75)
    shutil.copytree(lab["a"], lab["copy"], symlinks=True)
    lab.resume("copy", TRIP="raise@14", expect=1)
    client = mlflow.MlflowClient(f"sqlite:///{lab.outputs}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("scaffold").experiment_id])
    steps = {run.info.run_name: client.get_metric_history(run.info.run_id, "train/loss") for run in runs}
    assert {name: sorted(point.step for point in points) for name, points in steps.items()} == {
        "a": [3, 6],
        "copy": [9, 12],
    }
    assert {run.info.run_name: run.info.status for run in runs} == {"a": "KILLED", "copy": "FAILED"}


def test_a_tracker_that_fails_warns_and_training_goes_on(lab):
    pytest.importorskip("mlflow")
    output = lab.train("name=a", "writers=[local,mlflow]", "writers.mlflow.uri=unknown-scheme://store").output
    assert "MlflowWriter failed" in output
    assert status(lab["a"])["status"] == "finished"


def test_wandb_keeps_one_run_across_a_resume(lab):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    args = "name=a", "writers=[local,wandb]", "writers.wandb.mode=offline"
    for extra, code in (("stop_at=10", 75), ("stop_at=null", 0)):
        assert "failed" not in lab.train(*args, extra, expect=code, cold=True, HOME=lab.path).output
    files = sorted(lab["a"].glob("wandb/offline-run-*/*.wandb"))
    assert [path.name for path in files] == [f"run-{status(lab['a'])['id']}.wandb"] * 2
    rows = []
    for path in files:
        for record in map(Record.FromString, leveldb_records(path.read_bytes())):
            rows.append({item.key or ".".join(item.nested_key): item.value_json for item in record.history.item})
    sent = [(int(row["step"]), "train/loss", json.loads(row["train/loss"])) for row in rows if "train/loss" in row]
    assert sent == [row for row in logged(lab["a"]) if row[1] == "train/loss"]


def test_in_wandb_a_copy_is_another_run_and_a_failure_shows(lab):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    options = {"cold": True, "HOME": lab.path}
    lab.train("name=a", "writers=[local,wandb]", "writers.wandb.mode=offline", "stop_at=8", expect=75, **options)
    shutil.copytree(lab["a"], lab["copy"], symlinks=True)
    lab.resume("copy", TRIP="raise@14", expect=1, **options)
    endings = {}
    for path in lab["copy"].glob("wandb/offline-run-*/*.wandb"):
        records = list(map(Record.FromString, leveldb_records(path.read_bytes())))
        [code] = [record.exit.exit_code for record in records if record.HasField("exit")]
        endings[path.stem] = code, any(record.HasField("preempting") for record in records)
    assert endings == {f"run-{status(lab['a'])['id']}": (1, True), f"run-{status(lab['copy'])['id']}": (1, False)}


def leveldb_records(data):
    """wandb's offline file: a 7-byte header, then records in LevelDB's log format."""
    at, record = 7, b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += -at % 32768
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield record
            record = b""
