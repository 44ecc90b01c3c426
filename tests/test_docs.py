"""The docs' examples, run as printed."""

import ast
import importlib.util
import inspect
import math
import os
import pkgutil
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from docs import generate
from scaffold.config import schema
from tests.harness import ROOT, Process, assert_same_run, bits, logged, preloaded, processes_in, status, until, weights
from tests.release.kinds import RELEASES

# An example that has one of these texts must exit with that status.
EXIT_STATUSES = {"stop_at=": 75, "^C": 130, "differs, first": 1, "If you mean it": 2, "Add code=recorded": 2}


def blocks(page, *languages, section=None):
    return [code for language, code in all_blocks(page, section) if language in languages]


def all_blocks(page, section=None):
    text = (ROOT / "docs" / page).read_text("utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M)


def examples(page, section=None):
    """Each command of the `sh` and `console` blocks, with the output that the page shows for it."""
    for language, code in all_blocks(page, section):
        code = code.replace("\\\n", "")
        if language == "sh":
            yield from ((command, "") for command in code.splitlines())
        elif language == "console":
            yield from (example.split("\n", 1) for example in re.split(r"(?m)^\$ ", code)[1:])


def outline(text):
    """A text without what depends on the machine: numbers, hashes, the host, and the widths of columns."""
    text = re.sub(r" ago +\S+", " ago", text)  # the host, in `scaffold runs`
    text = re.sub(r"(?m)^\d+ +0\..*", "", text)  # the good samples of a replay, whose order may differ
    text = re.sub(r"(?m)^.*%\|.*", "", text)  # progress bars
    text = re.sub(r"(?<=_)[0-9a-f]{8}\b|--+|\^C|\b(kB|MB|s ago|min ago)\b", "", text)
    return " ".join(re.sub(r"-?\d[\d.,:]*(e-?\d+)?", "#", text).split())


def assert_shows(said, shown):
    """Each part of `shown` between two lines of `...` is in the output, in that order."""
    rest = outline(said.replace("\r", "\n"))
    for part in map(outline, re.split(r"(?m)^\.\.\.$", shown)):
        assert part in rest, f"The docs show:\n{shown}\nBut the command printed:\n{said}"
        rest = rest[rest.index(part) + len(part) :]


def write_files(page, folder):
    """Each block that begins with a comment naming its file."""
    for block in blocks(page, "python", "yaml"):
        if named := re.match(r"# (\S+)\n", block):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(block[named.end() :])


def commands(page, section=None):
    return [command for command, _ in examples(page, section)]


class Project:
    """A copy of the template, in which the docs' commands are run."""

    def __init__(self, path):
        self.path = path
        self.python = Path(sys.executable)

    def start(self, command, cold=False):
        """A plain Python command is forked from a process that has imported torch. Any other goes through bash."""
        env = {"PYTHONPATH": self.path, "PATH": f"{self.python.parent}:{os.environ['PATH']}", "TEMPLATE": ROOT}
        env |= {"HF_DATASETS_CACHE": self.path / "cache", "COLUMNS": 140}
        program, *arguments = shlex.split(command)
        needs_shell = re.search(r"[^\w\s=,./:%+-]", re.sub(r"'[^']*'", "", command))
        if cold or needs_shell or program not in ("python", "scaffold") or self.python != Path(sys.executable):
            return Process("bash", "-c", command, cwd=self.path, env=env, cold=True)
        if program == "scaffold":
            arguments = ["-m", "scaffold", *arguments]
        return Process(*arguments, cwd=self.path, env=env, project=self.path)

    def run(self, command, cold=False):
        return self.start(command, cold).wait(75 if "stop_at=" in command else 0, timeout=900).output

    def follow(self, page, section=None):
        write_files(page, self.path)
        return "".join(self.try_example(*example) for example in examples(page, section))

    def try_example(self, command, shown):
        """Run a command, with a Ctrl-C if the page shows one, and compare what it prints."""
        process = self.start(command)
        if "^C" in shown:
            name = re.search(r"\bname=(\w+)", command)[1]
            until((self.path / "outputs" / name / "checkpoints/latest").exists, 300, lambda: process.output)
            process.send(signal.SIGINT)
        codes = [code for text, code in EXIT_STATUSES.items() if text in f"{command}\n{shown}"]
        said = process.wait(max(codes, default=0), timeout=900).output.replace(f"{self.path}/", "")
        assert_shows(said, shown)
        return said

    def kill_and_repeat(self, command, name):
        """Run a command under another name, kill it after its first save, and run it again."""
        command = re.sub(r"\bname=\w+", f"name={name}", command)
        killed = self.start(command)
        until((self.path / "outputs" / name / "checkpoints/latest").exists, 300, lambda: killed.output)
        killed.send(signal.SIGKILL, group=True)
        until(lambda: not processes_in(self.path))
        self.run(command)
        first, second = status(self.path / "outputs" / name)["launches"]
        assert first["step"] < second["step"] < status(self.path / "outputs" / name)["steps"]

    def preloaded(self, *modules):
        for module in modules:
            if not importlib.util.find_spec(module.partition(".")[0]):
                pytest.skip(f"needs {module}")
        return preloaded(*modules, HF_DATASETS_CACHE=str(self.path / "cache"))

    def commit(self):
        self.run("git init -q && git add -A && git -c user.name=t -c user.email=t@example.org commit -qm work")


@pytest.fixture
def project(lab):
    shutil.copytree(ROOT / "scaffold", lab.path / "scaffold")  # with its bytecode
    for name in ("conf", "my_project", "tests", "benchmarks"):
        shutil.copytree(ROOT / name, lab.path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("train.py", "pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, lab.path)
    yield Project(lab.path)
    shutil.rmtree(lab.outputs, ignore_errors=True)  # Pretrained models leave gigabytes.


def curve(folder, name):
    return {step: value for step, logged_name, value in logged(folder) if logged_name == name}


def test_the_utilities_page(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks("utilities.md", "python")), "utf-8")
    assert "val/ema_loss 0.6" in Process("page.py", cwd=tmp_path).wait().output


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_the_links_outside_the_manual_lead_to_a_page_and_a_heading(page):
    """`make docs` checks those of the manual."""
    links = re.findall(r"]\((?!http)([^)#]+)#?([^)]*)", (ROOT / page).read_text("utf-8"))
    assert links
    for target, anchor in links:
        headings = re.findall(r"^#+ (.*)", (ROOT / target).read_text("utf-8"), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", ["training.md", "../README.md"])
def test_the_loop_that_the_docs_show_is_that_of_train_py(page):
    [loop] = [block for block in blocks(page, "python") if block.startswith("for ")]
    assert "".join(f"    {line}\n" for line in loop.splitlines()) in (ROOT / "train.py").read_text()


def test_the_generated_references_are_up_to_date_and_have_every_key():
    pages = generate.pages()
    assert [page.name for page, text in pages.items() if page.read_text("utf-8") != text] == [], "Run `make docs`."
    rows = dict(re.findall(r"^\| `([\w.]+)` \| `.*?` \| (.*?) \|", pages[ROOT / "docs/config-keys.md"], re.M))
    assert [key for key in schema.KEYS if not rows.get(key)] == []


def test_an_output_that_a_command_does_not_print_is_noticed():
    assert_shows("a\nloss 0.51\nb\nend", "loss 0.6\n...\nend\n")
    for shown in "accuracy 0.51\n", "end\n...\nloss 0.51\n", "a\nb\n":
        with pytest.raises(AssertionError):
            assert_shows("a\nloss 0.51\nb\nend", shown)


def test_every_page_with_a_command_is_run_by_a_test():
    source = Path(__file__).read_text("utf-8") + (ROOT / "tests/commands/test_check.py").read_text("utf-8")
    pages = [page.name for page in ROOT.glob("docs/*.md") if commands(page.name)]
    assert [page for page in pages if f'"{page}"' not in source and f"docs/{page}" not in source] == []


def test_the_api_reference_has_each_public_name_and_the_examples_import_no_other():
    documented = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.M))
    for package in ("launch", "training", "writers", "distributed", "nested"):
        public = {f"scaffold.{package}.{name}" for name in importlib.import_module(f"scaffold.{package}").__all__}
        assert public <= documented
    examples = [path for folder in ("tasks", "models", "datasets") for path in ROOT.glob(f"scaffold/{folder}/*.py")]
    for path in (*examples, ROOT / "train.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("scaffold")
                and node.module not in documented
            ):
                assert {f"{node.module}.{alias.name}" for alias in node.names} <= documented, path


def test_the_api_reference_lists_the_members_of_each_class_and_module():
    for name, options in re.findall(r"^::: (\S+)\n((?: .*\n)*)", (ROOT / "docs/api.md").read_text(), re.M):
        found = pkgutil.resolve_name(name)
        assert "members:" in options or not (inspect.isclass(found) or inspect.ismodule(found)), name


def test_each_heading_of_the_troubleshooting_page_is_in_a_message():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("scaffold/**/*.py"))
    headings = re.findall(r"^## `(.+)`", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.M)
    assert [heading for heading in headings if heading not in source] == [] != headings


def test_splits_may_be_targets_themselves(lab):
    split = "{_target_: parts.Points, length: 50, seed: 0}"
    (lab.path / "conf/data").mkdir(parents=True)
    (lab.path / "conf/data/plain.yaml").write_text(f"train: {split}\nval: {split}\n")
    lab.train("name=a", f"hydra.searchpath=[file://{lab.path}/conf]", "data=plain")
    assert status(lab["a"])["metrics"]["val/counted"] == 50


@pytest.mark.slow
def test_the_tutorial_and_then_dropping_the_examples(lab, project):
    project.commit()
    project.follow("tutorial.md")
    assert status(lab["whole"])["best"]["val/accuracy"] > 0.97
    assert len(list(lab["rates"].glob("*/checkpoints/best"))) == 4
    assert status(lab["two"])["launches"][0]["processes"] == 2

    config = (lab.path / "conf/config.yaml").read_text()
    for line in blocks("own-project.md", "yaml")[0].splitlines():
        config = re.sub(rf"^{line.split(':')[0]}: \w+", line, config, flags=re.M)
    (lab.path / "conf/config.yaml").write_text(config)
    project.follow("own-project.md", "Dropping the examples")
    assert status(lab["mine"])["status"] == "finished"
    assert [
        path
        for path in lab.path.glob("conf/*/*.yaml")
        if re.search(r"scaffold\.(tasks|models|datasets)", path.read_text())
    ] == []
    assert not list(lab.path.glob("scaffold/models/*.py"))
    project.run("lint-imports --no-cache")
    assert "mine" in project.run("scaffold runs", cold=True)  # the installed command itself


@pytest.mark.slow
def test_a_clone_of_the_first_release_takes_this_one_and_its_run_goes_on(lab):
    if subprocess.run(["git", "cat-file", "-e", RELEASES["0.1"]], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the git history")
    project = Project(lab.path)
    project.run(f'git clone -q --no-checkout "$TEMPLATE" . && git checkout -q {RELEASES["0.1"]}')
    write_files("tutorial.md", lab.path)
    shutil.copy(ROOT / "my_project/__init__.py", lab.path / "my_project")
    project.commit()
    project.run(
        "python train.py experiment=circle monitor.mode=max every.eval=50 every.save=50 epochs=3 name=a stop_at=15",
        cold=True,
    )
    listed = re.findall(r"^ (\S+) +\|", project.follow("own-project.md", "Taking a later release"), re.M)
    assert "conf/config.yaml" in listed and not [name for name in listed if "circle" in name]
    assert "Changed since the last launch, code" in project.run("python train.py resume=outputs/a")
    assert status(lab["a"])["status"] == "finished"  # tests/release checks the weights that such a run ends with.
    assert [launch["step"] for launch in status(lab["a"])["launches"]] == [0, 15]
    project.run("python train.py name=new max_minutes=5 every.eval=1ep epochs=1")  # with the old examples and conf/


@pytest.mark.slow
def test_the_page_on_tasks(lab, project):
    project.follow("tasks.md")
    assert status(lab["regression"])["metrics"]["val/mae"] < 1.2
    assert status(lab["auroc"])["best"]["val/auroc"] > 0.99
    warmup = math.ceil(2 * status(lab["penalized"])["samples_per_epoch"] / 60)
    (step, first), *_, (_, last) = curve(lab["penalized"], "train/strength").items()
    assert (first, last) == (pytest.approx(np.minimum(np.arange(1, step + 1) / warmup, 1).mean()), 1)


@pytest.mark.slow
def test_the_data_page(lab, project):
    said = project.follow("data.md")
    assert status(lab["rings"])["metrics"]["val/accuracy"] > 0.95
    assert list(curve(lab["epochs"], "val/loss")) == [20, 40, 60, 80]
    assert status(lab["ramp"])["steps"] == 20 + math.ceil((4 * 1197 - 20 * 15) / 60)
    assert status(lab["balanced"])["steps"] == 3 * 600 // 60
    assert curve(lab["mixed"], "train/epoch/noisy")[60] == pytest.approx(40 * 45 / 1197)
    assert sum(curve(lab["on_disk"], "train/skipped_samples").values()) in (24, 25)
    assert "splits itself among the 2 workers" in said
    assert curve(lab["sine"], "train/loss")[200] < curve(lab["sine"], "train/loss")[10] / 2


@pytest.mark.slow
def test_the_pages_on_training_options_optimizers_fine_tuning_and_logging(lab, project):
    said = "".join(map(project.follow, ["training.md", "optimizers.md", "fine-tuning.md", "logging.md"]))
    assert max(curve(lab["factors"], "train/lr/1").values()) == pytest.approx(10 * 2e-3, rel=0.02)
    assert f"outputs/notebook {status(lab['notebook'])['metrics']['val/accuracy']}" in said
    assert "4\tval/loss\t" in (lab["tsv"] / "metrics.tsv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["editing.md", "distributed.md", "mirror.md", "sweeps.md", "findings.md"])
def test_a_page_shows_what_its_commands_print(project, page):
    assert project.follow(page)


@pytest.mark.slow
def test_the_page_on_resuming(lab, project):
    project.follow("resuming.md")
    assert list(status(lab["first"])["launches"][-1]["changes"]) == ["epochs", "optimizer.lr"]
    rates = sorted(curve(job, "train/lr")[150] for job in lab["decays"].glob("decay*"))
    assert rates == pytest.approx([2e-3 / 50, 2e-3 / 25])


@pytest.mark.slow
def test_the_debugging_page_and_the_readme(lab, project):
    project.follow("debugging.md")
    planted, mended = (curve(lab[name], "train/loss") for name in ("planted", "mended"))
    assert [step for step in planted if planted[step] != mended[step]] == list(range(120, 201, 10))
    assert list(lab["profiled"].glob("profile/*.json"))
    assert re.search(r"index +loss\n[- ]+\n777 ", project.follow("../README.md"))
    assert status(lab["demo"])["status"] == "finished"


@pytest.mark.slow
def test_the_cross_validation_predicts_each_sample_once_and_well(lab, project):
    project.follow("cross-validation.md")
    labelled, out_of_fold, submission, unlabelled = (
        np.loadtxt(lab.path / f"{name}.csv", delimiter=",", skiprows=1)
        for name in ("train", "out_of_fold", "submission", "test")
    )
    out_of_fold = out_of_fold[out_of_fold[:, 0].argsort()]
    assert out_of_fold[:, 0].tolist() == labelled[:, 0].tolist() and (submission[:, 0] == unlabelled[:, 0]).all()
    assert ((out_of_fold[:, 1] > 0.5) == labelled[:, -1]).mean() > 0.95
    assert ((submission[:, 1] > 0.5) == (unlabelled[:, 1] + unlabelled[:, 2] > 2 * unlabelled[:, 3])).mean() > 0.95


@pytest.mark.slow
def test_the_page_on_comparing_runs(lab, project):
    pytest.importorskip("matplotlib")
    project.follow("results.md")
    assert "val/accuracy against step" in (lab["rates"] / "report.html").read_text()


@pytest.mark.slow
def test_the_page_on_evaluation_inference_and_export(lab, project):
    from safetensors.torch import load_file

    project.follow("predicting.md")
    assert np.loadtxt(lab.path / "digits.csv", delimiter=",", skiprows=1).shape == (300, 10)
    assert torch.load(lab.path / "labels.pt").shape == (1000,)
    assert load_file(lab.path / "weights.safetensors").keys() == weights(lab["final"]).keys()


@pytest.mark.slow
def test_the_recipes_for_ppo_and_a_lightning_module_learn_with_no_warning(lab, project):
    pytest.importorskip("gymnasium")
    pytest.importorskip("lightning")
    said = project.follow("recipes.md", "Reinforcement learning") + project.follow("recipes.md", "A LightningModule")
    assert "warning" not in said.lower()
    assert status(lab["cartpole"])["best"]["val/return"] > 100
    assert status(lab["lit"])["best"]["val/f1"] > 0.9


def bits_in_transformers(folder):
    from transformers import AutoModelForCausalLM

    return bits(AutoModelForCausalLM.from_pretrained(folder).state_dict())


@pytest.mark.slow
def test_a_language_model_goes_from_text_to_a_folder_that_transformers_loads(lab, project):
    (lab.path / "text.txt").write_text("".join(path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md"))))
    with project.preloaded("transformers.models.llama.modeling_llama") as call:
        assert "warning" not in call(project.follow, "language-model.md").lower()
        released = call(bits_in_transformers, lab.path / "released")
    trunk, decayed, tuned = (curve(lab[name], "val/loss") for name in ("trunk", "decayed", "tuned"))
    assert math.log(512) > trunk[30] > trunk[120] > decayed[160]
    assert curve(lab["trunk"], "train/tokens")[120] == (20 * 8 + 40 * 16 + 60 * 32) * 63
    assert tuned[0] > tuned[max(tuned)]
    assert curve(lab["aligned"], "train/loss")[40] < math.log(2)
    assert released == bits(weights(lab["aligned"], "best"))


@pytest.mark.slow
def test_a_hugging_face_model_is_killed_on_two_ranks_and_resumes_bitwise(lab, project):
    [command] = commands("recipes.md", "A Hugging Face model and dataset")
    with project.preloaded("transformers.models.gpt2.modeling_gpt2", "datasets") as call:
        call(project.follow, "recipes.md", "A Hugging Face model and dataset")
        call(project.kill_and_repeat, f"{command} every.save=3 checkpoint.keep=1", "killed")
        call(project.run, "scaffold export outputs/lines exported")
    assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in lab.path.glob("exported/*")}
    assert bits(weights(lab["killed"])) == bits(weights(lab["lines"]))
    assert logged(lab["killed"]) == logged(lab["lines"])


@pytest.mark.slow
def test_a_lora_run_has_small_checkpoints_and_resumes_bitwise(lab, project):
    with project.preloaded("peft", "datasets") as call:
        call(project.follow, "recipes.md", "A LoRA fine-tune")
        call(project.kill_and_repeat, *commands("recipes.md", "A LoRA fine-tune"), "killed")
        call(project.run, "scaffold export outputs/lora adapter")
    assert_same_run(lab["killed"], lab["lora"], unverified=[2])
    sizes = {path.stat().st_ino: path.stat().st_size for path in lab["killed"].glob("checkpoints/step_*/*")}
    assert sum(sorted(sizes.values())[:-1]) < 10e6 and max(sizes.values()) > 300e6
    from safetensors.torch import load_file

    adapter = load_file(lab.path / "adapter/adapter_model.safetensors")
    assert len(adapter) == 12 and all(tensor.any() for tensor in adapter.values())


@pytest.mark.slow
def test_an_image_folder_with_a_weighted_sampler_and_timm_resumes_bitwise(lab, project, vision_python):
    rng = np.random.default_rng(0)
    for split, counts in (("train", (60, 14, 6)), ("val", (4, 4, 4))):
        for label, count in enumerate(counts):
            (lab.path / f"photos/{split}/{label}").mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(100, size=(80, 96, 3)) + 150 * np.eye(3)[label]
                Image.fromarray(pixels.astype(np.uint8)).save(lab.path / f"photos/{split}/{label}/{number}.jpg")
    project.python = vision_python
    project.follow("recipes.md", "An image folder and a timm model")
    project.kill_and_repeat(*commands("recipes.md", "An image folder and a timm model"), "killed")
    assert_same_run(lab["killed"], lab["photos"], unverified=[2])
    assert status(lab["photos"])["metrics"]["val/accuracy"] > 0.9
