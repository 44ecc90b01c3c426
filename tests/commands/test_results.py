"""From runs to a paper: a mean is only ever over one experiment, and the tables and exports are true."""

import csv
import json
import re
import shutil
import statistics
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import scaffold
from scaffold.commands.table import _rounded
from scaffold.errors import Mistake
from scaffold.reports.records import find_runs
from tests.conftest import Lab
from tests.harness import LAB, ROOT, Process, bits, status, until, weights

TEXTS = "a_b 5% R&D", r"[x] \alpha ~$#{|}^ <b>*"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("swept"))
    lab.train(
        "-m", "name=s", "steps=1", "writers=[]", "seed=0,1,2", "+data.note=" + ",".join(f"'{text}'" for text in TEXTS)
    )
    return lab


def table(lab, *args):
    lines = lab.scaffold("table", *args, "--format=csv").output.splitlines()
    return list(csv.DictReader(line for line in lines if not line.endswith(".")))


def test_the_table_has_each_configs_mean_and_spread(swept):
    rows = table(swept, "outputs", "outputs/s")
    assert [(row["data.note"], row["runs"]) for row in sorted(rows, key=str)] == [(text, "3") for text in sorted(TEXTS)]
    scores = [status(job)["metrics"]["test/loss"] for job in swept["s"].glob("note-a_b*")]
    assert float(rows[0]["test/loss mean"]) == pytest.approx(statistics.mean(scores), rel=1e-12)
    assert float(rows[0]["test/loss std"]) == pytest.approx(statistics.stdev(scores), rel=1e-12)
    markdown = swept.scaffold("table", "outputs", "--metric", "test/loss").output
    assert r"| a_b 5% R\&D " in markdown and r"| \[x\] \\alpha \~\$#{\|}^ \<b\>\* " in markdown
    assert "Did you mean test/loss?" in swept.scaffold("table", "outputs", "--metric=test/los", expect=2).output


@pytest.mark.parametrize(
    ("mean", "std", "shown"),
    [
        (0.98765, 0.00123, ["0.9877", "0.0012"]),
        (0.5, 0.0996, ["0.50", "0.10"]),
        (12345.6, 234.5, ["12350", "230"]),
        (-0.123456, float("nan"), ["-0.1235"]),
        (1.0, 0.0, ["1.000", "0.000"]),
    ],
)
def test_a_figure_is_rounded_to_its_spread(mean, std, shown):
    assert _rounded(mean, std) == shown


@pytest.mark.slow
def test_the_table_equals_pandas(swept):
    pandas = pytest.importorskip("pandas")
    names = ["best/val/loss", "val/accuracy", "test/loss"]
    expected = pandas.read_csv(swept["s"] / "summary.csv").groupby("data.note")[names].agg(["mean", "std"])
    for row in table(swept, "outputs/s", *(f"--metric={name}" for name in names)):
        for name, kind in expected.columns:
            assert float(row[f"{name} {kind}"]) == pytest.approx(
                expected.loc[row["data.note"], (name, kind)], rel=1e-12
            )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(swept, tmp_path):
    body = swept.scaffold("table", "outputs", "--format=latex").output
    assert r"a\_b 5\% R\&D & $" in body
    head = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{head}\n{body}\\end{{document}}\n")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)


def test_a_copy_and_an_unfinished_run_are_left_out_and_named(lab, swept):
    shutil.copytree(swept["s"], lab["s"], symlinks=True)
    shutil.copytree(next(lab["s"].glob("note-a_b*")), lab["s"] / "z_copy", symlinks=True)
    lab.train("name=cut", "steps=1", "writers=[]", "seed=7", f"+data.note='{TEXTS[0]}'", TRIP="SIGKILL@1", expect=-9)
    said = lab.scaffold("table", "outputs").output
    assert "z_copy repeats another run's config and seed" in said and "cut is killed, so it is left out" in said
    assert [row["runs"] for row in table(lab, "outputs")] == ["3", "3"]


def trained_on_in_between(lab):
    lab.train("name=trunk", "stop_at=5", expect=75)
    yield "init_from=outputs/trunk"
    lab.train("name=trunk")
    yield "init_from=outputs/trunk"


def other_rate(lab):
    with pytest.MonkeyPatch.context() as patch:
        for rate in ("0.1", "0.2"):
            patch.setenv("RATE", rate)
            yield "optimizer.lr=${oc.env:RATE}"


def other_data(lab):
    for version in "12":
        (lab.path / "version").write_text(version)
        yield "data._target_=quirks.FromFile"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launches", "column"),
    [(trained_on_in_between, "began from"), (other_data, "training data"), (other_rate, "environment")],
)
def test_seeds_that_differ_in_what_no_config_shows_are_apart(lab, launches, column):
    for override, seeds in zip(launches(lab), ("0,1", "0,1,2"), strict=True):
        said = lab.train("-m", "name=s", "steps=2", override, f"seed={seeds}").output
    assert "3 finished" not in said
    rows = table(lab, "outputs/s")
    assert sorted(row["runs"] for row in rows) == ["1", "2"] and rows[0][column] != rows[1][column]


@pytest.mark.slow
def test_seeds_that_were_changed_on_the_way_or_left_their_loop_are_apart(lab):
    leaving = "        if run.config.seed == 3 and step == 4:\n            break\n        if step.due(run.every.log):"
    (lab.path / "mine.py").write_text(
        (ROOT / "train.py").read_text().replace("        if step.due(run.every.log):", leaving)
    )
    Process("mine.py", *LAB, "-m", "name=s", "steps=6", "seed=0,1,3", cwd=lab.path).wait()
    lab.train("name=two", "steps=6", "seed=2", "data.noise=0.5", "stop_at=3", expect=75)
    lab.resume("two", "data.noise=0.1")
    lab.train("name=four", "steps=4", "seed=4")
    lab.resume("four", "steps=6")
    found = {(row["changed"], row["loop"], row["runs"]) for row in table(lab, "outputs")}
    assert found == {
        ("", "", "2"),
        ("", "left early", "1"),
        *((text, "", "1") for text in ("data.noise=0.5 until step 3", "steps=4 until step 4")),
    }


@pytest.mark.slow
def test_seeds_whose_data_and_weights_follow_the_seed_by_design_are_one_row(lab):
    for seed in "01":
        lab.train(f"name=trunk{seed}", f"seed={seed}", "steps=1")
    args = "init_from='outputs/trunk${seed}'", "data.train='10${seed}'"
    assert "2 finished" in lab.train("-m", "name=s", "steps=2", "seed=0,1", *args).output
    assert [row["samples"] for row in table(lab, "outputs/s")] == ["100, 101"]


@pytest.mark.slow
def test_a_run_goes_by_the_weights_that_it_first_loaded(lab):
    lab.train("name=trunk", "checkpoint.keep_every=5", "stop_at=5", expect=75)
    lab.train("name=whole", "init_from=outputs/trunk", "steps=3")
    lab.train("name=a", "init_from=outputs/trunk", "steps=3", TRIP="SIGKILL@2", expect=-9)
    lab.train("name=trunk", "checkpoint.keep_every=5")
    lab.train("name=a", "init_from=outputs/trunk", "steps=3")
    assert bits(weights(lab["a"])) == bits(weights(lab["whole"]))
    shutil.rmtree(lab["trunk"] / "checkpoints/step_00000005")
    assert "step_00000005, by init_from, and those weights" in lab.scaffold("reproduce", lab["a"], expect=2).output


@pytest.mark.slow
def test_a_search_may_not_contradict_the_monitor(lab):
    pytest.importorskip("optuna")
    args = "-m", "search=optuna", "monitor.mode=max", "hydra.sweeper.direction=minimize", "optimizer.lr=interval(0,1)"
    assert "direction=minimize contradicts monitor.mode=max" in lab.train(*args, expect=2).output


def test_runs_fits_the_terminal_and_says_how_each_run_stands(lab):
    lab.train("name=killed_" + "long" * 30, "seed=1", TRIP="SIGKILL@7", expect=-9)
    lab.train("name=stopped", "optimizer.lr=0.1", TRIP="SIGTERM@7", expect=143)
    lab.train("name=failed", "model.width=5", TRIP="raise@7", expect=1)
    going = lab.start("name=going", WAIT="10")
    until(lambda: len(lab.runs()) == 4 and status(lab["going"]).get("saved") == 8, 60, lambda: going.output)
    for width in (50, 80, 200):
        said = Process("-m", "scaffold", "runs", cwd=lab.path, env={"COLUMNS": width}).wait().output
        assert max(map(len, said.splitlines())) <= width
        assert re.search(r"going +running +8/20", said) and re.search(r"long +killed +[345]/20", said)
    assert re.search(r"8/20 +\d+ s +\d+ s ago +\S+ +\d+ [kM]B", said) and "optimizer.lr" in said
    assert "stopped: saved and stopped by SIGTERM" in said and "failed: KeyError: 'tripped'" in said
    [row] = json.loads(lab.scaffold("runs", "--status=killed", "--json").output)
    files = [path for path in (lab.path / row["run"]).rglob("*") if path.is_file() or path.is_symlink()]
    assert row["run/bytes"] == sum(path.lstat().st_size for path in files if not path.is_dir())


@pytest.mark.slow
def test_curves_against_samples_and_tokens(lab):
    page = pytest.importorskip("scaffold.reports.page")
    (lab.path / "text.txt").write_text("abcdefgh" * 99)
    args = "experiment=char_lm", "data.path=text.txt", "data.context=8", "model.layers=1", "task.sample_length=1"
    lab.train(*args, "steps=6", "every={log:2,eval:3}", "batch.stages=[{from_step:5,size:20}]", preset=())
    samples = [3 * 12, 4 * 12 + 2 * 20]
    assert page.mean_curves(find_runs([lab.outputs]), "samples")["val/loss"].x.tolist() == samples
    assert page.mean_curves(find_runs([lab.outputs]), "tokens")["val/loss"].x.tolist() == [8 * n for n in samples]
    lab.scaffold("report", "outputs", "--x=tokens")
    assert "val/loss against tokens" in (lab.outputs / "report.html").read_text()


def test_an_export_holds_the_evaluated_weights_or_a_part(lab, reference):
    run = reference("task._target_=quirks.Distilling", "ema=0.5")
    teacher = weights(run, "latest", "training.pt")["task"]["teacher"]
    for args, expected in (
        (["a.safetensors"], weights(run, "best", "ema.pt")),
        (["b/raw.PT", "--part=model", "--checkpoint=16"], weights(run, "step_00000016")),
        (
            ["d.pt", "--part=teacher.head", "--checkpoint=latest"],
            {key: teacher[f"head.{key}"] for key in ("bias", "weight")},
        ),
    ):
        lab.scaffold("export", run, *args)
        found = (load_file if args[0].endswith("s") else torch.load)(lab.path / args[0])
        assert bits(dict(sorted(found.items()))) == bits(dict(sorted(expected.items())))
    assert bits(scaffold.load_model(run, "latest", part="teacher").state_dict()) == bits(teacher)
    assert "no `save_pretrained`" in lab.scaffold("export", run, "folder", expect=2).output
    with pytest.raises(Mistake, match=r"no module techer\. It has model, teacher"):
        scaffold.load_model(run, part="techer")


def test_a_checkpoints_path_works_where_a_runs_does_also_if_links_are_text_files(lab, reference):
    shutil.copytree(reference(), lab["a"], symlinks=True)
    latest = lab["a"] / "checkpoints/latest"
    latest.unlink()
    latest.write_text("step_00000020\n")
    older = latest.with_name("step_00000016")
    assert bits(scaffold.load_model(latest).state_dict()) == bits(weights(reference()))
    assert json.loads(lab.scaffold("eval", older, "--json").output)["step"] == 16
    assert "step_00000020/model.pt" in lab.train(f"init_from={latest}/model.pt", "steps=0", "name=b").output
    assert "finished" in lab.scaffold("runs", older).output
    assert (
        f"Name its run, {lab['a']}, or go on from it with branch_from=" in lab.train(f"resume={older}", expect=2).output
    )


CONFIGURED = """
import pathlib, types, torch
from scaffold.training import Task

class Model(torch.nn.Linear):
    def __init__(self, features, **_):
        super().__init__(features, 1)
        self.config = types.SimpleNamespace(scale=1)

class Data:
    def __init__(self, **_):
        self.features = int(pathlib.Path("features.txt").read_text())
        self.train = self.val = torch.ones(24, self.features)

class Fit(Task):
    def __init__(self, model, recipe, scale=1):
        super().__init__(model, recipe)
        model.config.scale = scale

    def forward(self, batch):
        return {"loss": (self.model(batch) * self.model.config.scale) ** 2}
"""


@pytest.mark.parametrize("scale", [1, 7])
def test_a_loaded_model_needs_no_data_and_has_what_the_tasks_constructor_has_set(lab, scale):
    (lab.path / "configured.py").write_text(CONFIGURED)
    (lab.path / "features.txt").write_text("5")
    parts = "model._target_=configured.Model", "data._target_=configured.Data", "task._target_=configured.Fit"
    lab.train("name=a", *parts, "+model.features=???", f"+task.scale={scale}", "steps=2")
    assert status(lab["a"])["task_changes_model"] == (scale != 1)
    (lab.path / "features.txt").unlink()
    (lab.path / "load.py").write_text("import scaffold; print(scaffold.load_model('outputs/a').config)")
    assert f"scale={scale}" in Process("load.py", cwd=lab.path).wait().output
    lab.scaffold("export", "outputs/a", "a.safetensors")
    assert bits(load_file(lab.path / "a.safetensors")) == bits(dict(weights(lab["a"], "best")))
    assert (lab.path / "a.safetensors").stat().st_mode == (lab.path / "load.py").stat().st_mode
