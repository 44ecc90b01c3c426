import os
import pty
import re
import secrets
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from scaffold.loading.reading import SUMMARIZED_SAMPLES
from tests.conftest import Lab
from tests.harness import LAB, TRAIN, bits, charted, contents, events, logged, status, weights

SECRET = secrets.token_hex()


def test_a_run_leaves_the_folder_of_the_contract(reference):
    run = reference()
    names = {"config.yaml", "env.txt", "code", "train.log", "status.json", "metrics.jsonl", "tensorboard", "images"}
    assert names <= {path.name for path in run.iterdir()}
    losses = {step: value for step, name, value in logged(run) if name == "val/loss"}
    assert list(losses) == [5, 10, 15, 20]
    assert [step for step, name, _ in logged(run) if name == "train/loss"] == [3, 6, 9, 12, 15, 18, 20]
    found = status(run)
    assert (found["format"], found["status"], found["step"]) == (1, "finished", 20)
    assert (found["metrics"]["val/loss"], found["best"]["step"]) == (losses[20], min(losses, key=losses.get))
    assert charted(run) == sorted((step, name, float(np.float32(value))) for step, name, value in logged(run))
    reader = events(run / "tensorboard")
    assert {"perf/samples_per_second", "perf/data_wait", "perf/peak_memory_mb"} <= set(reader.Tags()["scalars"])
    assert b"optimizer.lr: 0.02" in reader.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    hparams = parse_session_start_info_plugin_data(reader.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert hparams.hparams["optimizer.lr"].number_value == 0.02


@pytest.fixture(scope="module")
def detailed(tmp_path_factory):
    """The reference run as a sweep of one job, which counts in epochs, logs every step and reads a secret."""
    lab = Lab(tmp_path_factory.mktemp("detailed"))
    args = "-m", "name=a", "every.log=1", "steps=null", "epochs=3.25", "+data.note=${oc.env:TOKEN}"
    lab.output = lab.train(*args, READS="reads", TOKEN=SECRET).output
    return lab


def test_a_logged_value_is_the_mean_since_the_last(detailed, reference):
    runs = detailed.runs()[0], reference()
    each, windows = ([value for _, name, value in logged(run) if name == "train/loss"] for run in runs)
    assert windows == pytest.approx([np.mean(each[start : start + 3]) for start in range(0, 20, 3)])


def test_epochs_give_the_length(detailed):
    assert status(detailed.runs()[0])["step"] == 20  # 3.25 epochs of six steps, rounded up
    assert sorted(map(int, (detailed.path / "reads").read_text().split()[SUMMARIZED_SAMPLES:][:288])) == sorted(
        [*range(144)] * 2
    )


def test_a_secret_from_the_environment_is_never_written(lab, detailed):
    error = lab.train("precision=${oc.env:TOKEN}", expect=2, TOKEN=SECRET).output
    files = contents(detailed.outputs) | contents(lab.path)
    assert not any(SECRET.encode() in data for data in files.values())
    assert SECRET not in detailed.output + error
    assert yaml.safe_load((detailed.runs()[0] / "config.yaml").read_text())["data"]["note"] == "${oc.env:TOKEN}"


def test_launches_at_once_get_a_folder_each(lab):
    for process in [lab.start("steps=1e0", "epochs=1_000", "model.width=1e1") for _ in range(2)]:
        process.wait()
    names = [str(run.relative_to(lab.outputs)) for run in lab.runs()]
    assert len(names) == 2
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\d/\d\d-\d\d-\d\d-\w+", name) for name in names)
    assert "steps: 1\n" in (lab.runs()[0] / "config.yaml").read_text()


def test_an_error_in_the_users_code_keeps_its_traceback(lab):
    for args, trip, error in ((["model.width=13"], "", "ZeroDivisionError"), ([], "raise@5", "KeyError")):
        output = lab.train("name=a", "steps=5", *args, expect=1, TRIP=trip).output
        for text in (output, (lab["a"] / "train.log").read_text()):
            assert all(words in text for words in ("Traceback", "parts.py", error))
        assert status(lab["a"])["status"] == "failed"
    lab.train("name=a", "steps=5")
    assert "error" not in status(lab["a"])


@pytest.mark.parametrize("names", [["config.yaml"], ["status.json", "metrics.jsonl", "code/mine.py", "images/1.png"]])
def test_someone_elses_files_are_never_overwritten(lab, names):
    for name in names:
        (lab.path / name).parent.mkdir(exist_ok=True)
        (lab.path / name).write_text("{}")
    listed = lab.train("hydra.run.dir=.", expect=2).output.partition("would overwrite")[2]
    assert all(name.split("/")[0] in listed for name in names)
    (lab.path / "broken.py").write_text("def")
    assert "SyntaxError" in lab.train("hydra.run.dir=.", "model._target_=broken.Net", expect=1).output
    assert all((lab.path / name).read_text() == "{}" for name in names)
    assert not (lab.path / "train.log").exists()


def test_logs_that_runs_share_are_not_rewound(lab):
    (lab.path / "metrics.jsonl").write_text('{"step": 5, "train/loss": 0.5}\n')
    lab.train("hydra.run.dir=elsewhere", "steps=1", f"writers.local.save_dir={lab.path}")
    assert [step for step, name, _ in logged(lab.path) if name == "train/loss"] == [5, 1]
    assert status(lab.path / "elsewhere")["status"] == "finished"


def test_a_step_that_becomes_the_last_is_logged_and_evaluated(lab, reference):
    lab.train("name=a", "schedule=constant", "stop_at=2", expect=75)
    lab.resume("a", "steps=2")
    assert sorted(logged(lab["a"])) == sorted(logged(reference("schedule=constant", "steps=2")))


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_lines(lab):
    plain = lab.train("name=a").output
    assert re.search(r"step 20/20  train/loss .* samples/s .* left", plain)
    assert all(words in plain for words in ("optimizer.lr", "parameters", "val/accuracy", "tensorboard --logdir"))
    assert "\r" not in plain
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=theirs, check=True)
    with subprocess.Popen([sys.executable, TRAIN, *LAB], cwd=lab.path, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        while b"--logdir" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert re.search(rb"\r100%\|.*20/20, 00:00 left, epoch 3.33, train/loss [\d.]+, [\d,]+ samples/s", shown)


def test_fine_tuning_loads_what_fits_and_skips_only_what_is_named(lab, reference):
    args = f"init_from={reference()}", "model.classes=4", "init_skip=[head,tied]", "freeze=[stem]"
    lab.train("name=a", "steps=3", *args, "+lr_factors={blocks.0:0}")
    before, after = weights(reference(), "best"), weights(lab["a"])
    kept = {key for key in after if key != "mask" and torch.equal(before[key], after[key])}
    assert kept == {"stem.0.weight", "stem.0.bias", "blocks.0.0.weight", "blocks.0.0.bias"}


@pytest.mark.slow
def test_debug_presets(lab, reference):
    lab.train("name=quick", "debug=quick")
    assert (status(lab["quick"])["step"], status(lab["quick"])["metrics"]["val/counted"]) == (4, 48)
    lab.train("name=overfit", "debug=overfit", "every={eval:null,save:null}", READS="reads")
    assert status(lab["overfit"])["metrics"]["val/accuracy"] == 1
    assert len(set((lab.path / "reads").read_text().split())) == 24
    assert "returned nan values" in lab.train("debug=anomaly", TRIP="nan@2", expect=1).output
    assert re.search(r"Self CPU %.*\n.*\n(.*\d%.*\n){15}", lab.train("name=profile", "debug=profile").output)
    assert "aten::addmm" in (lab["profile"] / "profile/trace.json").read_text()
    assert bits(weights(lab["profile"])) == bits(weights(reference()))


@pytest.mark.parametrize(("mode", "code", "warned"), [("fast", 0, False), ("repeatable", 0, True), ("exact", 1, True)])
def test_an_op_with_no_deterministic_kernel(lab, mode, code, warned):
    output = lab.train("task._target_=quirks.Loose", f"determinism={mode}", "steps=1", expect=code).output
    assert ("does not have a deterministic implementation" in output) == warned
