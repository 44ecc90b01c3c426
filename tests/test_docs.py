"""The docs' examples, run as printed."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from tests.harness import ROOT, TRAIN, Process, bits, logged, processes_in, status, until, weights


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)
    return [text for language, text in found if language in languages]


def write_files(page, folder):
    """Each block that begins with a comment naming its file."""
    for block in blocks(page, "python", "yaml"):
        name, content = block.removeprefix("# ").split("\n", 1)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def test_the_utilities_page(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks("docs/utilities.md", "python")), "utf-8")
    assert "val/ema_loss 0.6" in Process("page.py", cwd=tmp_path).wait().output


@pytest.mark.slow
def test_adding_a_model_a_dataset_a_task_and_a_writer(lab):
    for name in ("scaffold", "conf"):
        shutil.copytree(ROOT / name, lab.path / name)
    shutil.copy(TRAIN, lab.path)
    write_files("docs/extending.md", lab.path)
    for command in blocks("docs/extending.md", "sh"):
        Process(*shlex.split(command)[1:], cwd=lab.path, env={"PYTHONPATH": ""}, cold=True).wait()
    assert status(lab["rings"])["metrics"]["val/accuracy"] > 0.95
    assert status(lab["auroc"])["best"]["val/auroc"] > 0.99
    assert "4\tval/loss\t" in (lab["tsv"] / "metrics.tsv").read_text()


def test_a_torch_scheduler_and_splits_that_are_targets_themselves(lab):
    write_files("docs/recipes.md", lab.path)
    split = "{_target_: parts.Points, length: 50, seed: 0}"
    (lab.path / "conf/data/plain.yaml").write_text(f"train: {split}\nval: {split}\n")
    lab.train("name=a", f"hydra.searchpath=[file://{lab.path}/conf]", "schedule=one_cycle", "data=plain", "every.log=1")
    rates = [value for _, name, value in logged(lab["a"]) if name == "train/lr"]
    assert (rates[0], max(rates)) == pytest.approx((0.02 / 25, 0.02))


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.slow
def test_a_hugging_face_model_is_killed_on_two_ranks_and_resumes_to_the_same_bits(lab):
    pytest.importorskip("transformers")
    pytest.importorskip("datasets")
    write_files("docs/recipes.md", lab.path)
    (lab.path / "lines.txt").write_text("".join(f"Line {n} says{' so' * (n % 7)}.\n" for n in range(60)))
    preset = shlex.split(
        re.search(r"python train.py (model=distilgpt2.*\n.*)", (ROOT / "docs/recipes.md").read_text())[1]
    )
    args = "data.path=lines.txt", "steps=8", "every={log:1,eval:null,save:3}", "checkpoint.keep=1"
    options = {"preset": ["--config-dir=conf", *filter(str.strip, preset)], "HF_DATASETS_CACHE": lab.path / "cache"}
    lab.start("name=whole", *args, **options).wait(timeout=900)
    killed = lab.start("name=killed", *args, **options)
    until((lab["killed"] / "checkpoints/latest").exists, 300, lambda: killed.output)
    killed.send(signal.SIGKILL, group=True)
    until(lambda: not processes_in(lab.path))
    lab.start("name=killed", *args, **options).wait(timeout=300)
    assert status(lab["killed"])["launches"][1]["step"] == 3
    assert bits(weights(lab["killed"])) == bits(weights(lab["whole"]))
    assert logged(lab["killed"]) == logged(lab["whole"])
    shutil.rmtree(lab.outputs)  # 2 GB


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains_in_an_empty_folder(tmp_path, source):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True, env=env)
        [package] = tmp_path.glob("dist/*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    install = tmp_path / "env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package
    subprocess.run(install, check=True, env=env)
    (tmp_path / "empty").mkdir()
    subprocess.run([tmp_path / "env/bin/scaffold", "train", "name=a"], cwd=tmp_path / "empty", check=True, env=env)
    assert status(tmp_path / "empty/outputs/a")["metrics"]["val/accuracy"] >= 0.97
    shutil.rmtree(tmp_path / "env")
