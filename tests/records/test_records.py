"""A run folder says nothing untrue, and holds no secret."""

import csv
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from scaffold.base.secrecy import holds_secret
from scaffold.building.stored import read_checked, read_checkpoint
from scaffold.files import is_locked, locked
from scaffold.folder.folder import RunFolder
from scaffold.reports.curves import mean_curves
from scaffold.reports.records import Record
from tests.harness import LAB, TRAIN, assert_same_run, contents, status, until

# Computed, because a run records the diff of this file too.
SECRET, OTHER_SECRET = (f"made-up-{number**9:x}" for number in (11, 13))


def ranking(output):
    """The words of each row of a sweep's last table."""
    return [line.split() for line in output.rsplit("--\n", 1)[1].split("\n\n")[0].splitlines()]


@pytest.mark.slow
def test_a_change_under_a_swept_group_is_not_averaged_as_a_seed(lab):
    lab.train("-m", "name=s", "steps=1", "optimizer=adamw,sgd", "seed=0,1")
    output = lab.train("-m", "name=s", "steps=1", "optimizer=adamw,sgd", "seed=2,3", "optimizer.lr=0.5").output
    assert sorted(row[:3] for row in ranking(output)) == [
        [name, rate, "2"] for name in ("adamw", "sgd") for rate in ("0.02", "0.5")
    ]


@pytest.mark.slow
def test_folds_are_averaged_when_named_and_a_change_of_code_is_reported(lab):
    (lab.path / "mine.py").write_text("from parts import Net\n")
    args = "-m", "name=s", "steps=1", "model._target_=mine.Net", "average_over=[data.note]", "data.noise=0.1,0.2"
    output = lab.train(*args, "+data.note=0,1").output
    assert sorted(row[:3] for row in ranking(output)) == [["0.1", "2", "finished"], ["0.2", "2", "finished"]]
    assert "code changed" not in output

    (lab.path / "mine.py").write_text("from parts import Net  # edited\n")
    assert re.search("code changed.*/mine.py", lab.train(*args, "+data.note=0,1,2").output)
    rows = csv.DictReader((lab["s"] / "summary.csv").open())
    assert {(row["data.note"], row["code"]) for row in rows} == {("0", "1"), ("1", "1"), ("2", "2")}


def test_a_finished_run_is_not_relabelled_and_a_copy_is_another_run(lab, reference):
    shutil.copytree(reference(), lab["a"], symlinks=True)
    before = contents(lab["a"])
    assert "No step is left to use clip_norm" in lab.resume("a", "clip_norm=1", expect=2).output
    assert contents(lab["a"]) == before
    lab.resume("a", "steps=21")
    assert status(lab["a"])["id"] != status(reference())["id"]


def test_a_lost_status_file_costs_no_record(lab, reference):
    lab.train("name=a", "stop_at=7", expect=75)
    before = status(lab["a"]), contents(lab["a"] / "launches"), contents(lab["a"] / "code")
    (lab["a"] / "status.json").unlink()
    lab.train("name=a")
    assert (status(lab["a"])["id"], status(lab["a"])["launches"][0]) == (before[0]["id"], before[0]["launches"][0])
    assert (contents(lab["a"] / "launches/1"), contents(lab["a"] / "code")) == before[1:]
    assert_same_run(lab["a"], reference())


@pytest.mark.slow
@pytest.mark.parametrize(("prefix", "code", "step"), [((), 129, 7), (("nohup",), 0, 20)])
def test_a_closed_terminal_saves_and_stops_unless_under_nohup(lab, prefix, code, step):
    ours, theirs = pty.openpty()
    command = "setsid", "--ctty", *prefix, sys.executable, TRAIN, *LAB, "name=a", "task._target_=quirks.Waiting"
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    process = subprocess.Popen(command, cwd=lab.path, stdin=theirs, stdout=theirs, stderr=theirs)
    signal.signal(signal.SIGHUP, inherited)
    until(lambda: (select.select([ours], [], [], 0)[0] and not os.read(ours, 9999)) or (lab.path / "waiting").exists())
    os.close(theirs)
    os.close(ours)
    (lab.path / "closed").touch()
    assert (process.wait(60), status(lab["a"])["step"]) == (code, step)


def test_a_lock_survives_its_holder_reading_the_file(tmp_path):
    with locked(tmp_path / "lock"):
        shutil.copy(tmp_path / "lock", tmp_path / "backup")
        probe = (
            f"from pathlib import Path; from scaffold.files import is_locked; print(is_locked(Path('{tmp_path}/lock')))"
        )
        assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "True\n"
    assert not is_locked(tmp_path / "lock")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("prod.env", "A=1", True),
        ("Secrets.yml", "a: 1", True),
        ("setup.sh", f"export WANDB_API_KEY={SECRET}", True),
        ("db.py", f'URL = "postgres://me:{SECRET}@db/x"', True),
        ("conf.py", f'password = "{SECRET}"', True),
        ("conf.py", "password = os.environ['PASSWORD']", False),
        ("model.yaml", "pad_token: <pad>\neos_token: endoftext\napi_key: ${oc.env:KEY}", False),
        ("tokenizer.py", "token = vocabulary[word]", False),
    ],
)
def test_files_with_secrets_are_told_from_ordinary_ones(name, text, expected):
    assert holds_secret(name, text) == expected


ALLOW = "allow=[secret_in_config]"


def test_allowed_secrets_in_a_config_are_only_in_the_files_that_a_resume_needs(lab):
    note = f"+data.note=['s3://me:{SECRET}@bucket','${{oc.env:KEY}}']"
    args = "-m", "name=s", "task._target_=quirks.Leaking", note, "seed=0", "distributed.nproc=2", ALLOW
    assert "write ${oc.env:NAME}" in lab.train(*args, KEY=OTHER_SECRET, expect=1).output
    lab.scaffold("runs", "--json")
    files = contents(lab.outputs)
    assert {path.name for path, data in files.items() if SECRET.encode() in data} == {"config.yaml"}
    assert [path for path, data in files.items() if OTHER_SECRET.encode() in data] == []
    assert "401 for ***" in status(lab.runs()[0])["error"]


def test_the_tools_mask_a_secret_that_differs_between_runs(lab):
    lab.train("-m", "name=s", "steps=1", ALLOW, f"+data.note='ftp://a:{SECRET}@x','ftp://b:{SECRET}@x'")
    shown = lab.scaffold("runs", "--csv").output + lab.scaffold("diff", *lab.runs()).output
    shown += (lab["s"] / "summary.csv").read_text()
    assert SECRET not in shown and shown.count("ftp://a:***@x") == 3


@pytest.mark.slow
def test_a_long_curve_is_downsampled_with_its_spikes_kept(tmp_path):
    values = np.random.default_rng(0).random(50_000)
    values[[7, 31_234]] = 99, -99
    rows = (json.dumps({"step": step, "train/loss": value}) + "\n" for step, value in enumerate(values))
    (tmp_path / "metrics.jsonl").write_text("".join(rows))
    curve = mean_curves([Record(RunFolder(tmp_path))], "step")["train/loss"]
    assert len(curve.x) <= 1002 and {0, 7, 31_234, 49_999} <= set(curve.x)
    assert curve.mean.tolist() == values[curve.x.astype(int)].tolist()


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_looked_up_again(lab, reference):
    shutil.copytree(reference(), lab["a"], symlinks=True)
    run = RunFolder(lab["a"])

    def read_while_pruned(path):
        if path == run.checkpoints.path(20):
            run.checkpoints.prune(20)
        return read_checked(path)

    assert read_checkpoint(run, "latest", read_while_pruned)["progress"]["step"] == 16
