import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import scaffold
from scaffold.errors import Mistake
from tests.conftest import Lab
from tests.harness import bits, contents, logged, status, weights

HOSTILE = "=cmd|<script>document.title='ran'</script>$x^$"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("swept"))
    lab.train("-m", "name=s", "steps=5", "optimizer.lr=0.002,0.02", "seed=0,1", f'+data.note="{HOSTILE}"')
    lab.train("name=plain", "ema=0.5", "monitor.mode=max")  # So its best checkpoint is its first, not its last.
    return lab


def test_runs_shows_only_the_keys_that_differ_and_sorts(swept):
    rows = json.loads(swept.scaffold("runs", "outputs/s", "--json", "--sort=val/loss", "--descending").output)
    assert [key for key in rows[0] if "/" not in key] == ["run", "status", "step", "seed", "optimizer.lr"]
    losses = [status(run)["metrics"]["val/loss"] for run in swept.runs()[1:]]
    assert [row["val/loss"] for row in rows] == sorted(losses, reverse=True)
    assert "Did you mean val/loss?" in swept.scaffold("runs", "--sort=val/los", expect=2).output


def test_config_values_never_become_formulas(swept):
    rows = list(csv.DictReader(swept.scaffold("runs", "--csv").output.splitlines()))
    assert {row["data.note"] for row in rows} == {"", f"'{HOSTILE}"}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("status.json", '{"status": "fini'),
        ("status.json", '{"status": "finished", "step": 1, "metrics": [], "best": {}}'),
        ("status.json", "[]"),
        ("config.yaml", "a: !!python/object/apply:os.mkdir [executed]"),
        ("config.yaml", "&a {a: *a}"),
    ],
)
def test_a_damaged_folder_is_one_marked_row(lab, reference, file, content):
    for name in "ab":
        shutil.copytree(reference(), lab[name])
    (lab["a"] / file).write_text(content)
    assert [row["status"] for row in json.loads(lab.scaffold("runs", "--json").output)] == ["damaged", "finished"]
    assert not (lab.path / "executed").exists()


def test_looking_at_runs_imports_no_torch(swept):
    command = [sys.executable, "-X", "importtime", "-m", "scaffold", "runs"]
    done = subprocess.run(command, cwd=swept.path, capture_output=True, text=True, check=True)
    assert len(done.stdout.splitlines()) == 2 + 5
    assert not re.search(r"\| +(torch|hydra)", done.stderr)


def test_diff_shows_config_code_packages_and_results(lab, swept):
    first, second = sorted(swept["s"].glob("lr-0.02_*"), key=lambda job: "seed-1" in job.name)
    shutil.copytree(second, lab["b"])
    (lab["b"] / "code/packages.txt").write_text("torch==1.0\n")
    (lab["b"] / "code/untracked").mkdir(exist_ok=True)
    (lab["b"] / "code/untracked/new.py").write_text("added = 1\n")
    output = lab.scaffold("diff", first, lab["b"]).output
    for pattern in (r"seed +0 +1\n", r"\+added = 1", r"torch \S+ -> 1\.0", r"val/loss +0\.\d+ +0\.\d+"):
        assert re.search(pattern, output)
    assert "optimizer.lr" not in output


def test_the_test_split_is_evaluated_once_with_the_best_weights_and_eval_repeats_that(swept):
    run, before = swept["plain"], contents(swept["plain"])
    best = json.loads(swept.scaffold("eval", run, "--json").output)
    assert best == status(run)["best"] | {k: v for k, v in status(run)["metrics"].items() if k.startswith("test/")}
    assert best["step"] == 5 and [name for _, name, _ in logged(run)].count("test/loss") == 1
    other = json.loads(swept.scaffold("eval", run, "--checkpoint=16", "data.val=7", "--json").output)
    assert (other["step"], other["val/counted"]) == (16, 7)
    assert "does not fit" in swept.scaffold("eval", run, "model.width=8", expect=2).output
    with pytest.raises(Mistake, match="has no checkpoint 3"):
        scaffold.load_model(run, 3)
    assert "best job is outputs/s/lr-0.02_" in swept.scaffold("eval", "outputs/s").output
    assert contents(run) == before


def test_load_model_gives_the_evaluated_weights_and_leaves_the_rng_alone(swept):
    run, state = swept["plain"], torch.get_rng_state()
    model = scaffold.load_model(run)
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.training
    assert bits(model.state_dict()) == bits(weights(run, "best", "ema.pt"))
    assert bits(scaffold.load_model(run, "latest", ema=False).state_dict()) == bits(weights(run))


@pytest.mark.slow
def test_the_report_shows_in_a_browser_with_config_values_as_text(swept, tmp_path):
    pytest.importorskip("matplotlib")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    page = tmp_path / "report.html"
    swept.scaffold("report", "outputs", "-o", page)
    assert not re.search(r'(src|href)="(?!data:)', page.read_text())
    probe = "onload = () => document.body.dataset.shown = [...document.images].filter(i => i.naturalWidth).length"
    page.write_text(page.read_text() + f"<script>{probe}</script>")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-quic"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.check_output([chromium, *flags, "--dump-dom", page.as_uri()], text=True, timeout=60)
    assert "<title>outputs</title>" in dom
    assert "=cmd|&lt;script&gt;" in dom
    assert f'data-shown="{dom.count("<img")}"' in dom
    for alt in ("val/loss against step", "best/val/loss against optimizer.lr", "val/picture"):
        assert f'alt="{alt}"' in dom
