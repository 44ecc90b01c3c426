import pytest
import torch
import yaml
from omegaconf import OmegaConf

from scaffold.building.device import choose_device
from scaffold.config.changes import as_stored
from scaffold.config.check import OwnKeys, checked
from scaffold.errors import Mistake
from scaffold.launch.compose import without_hydra
from tests.harness import LAB, SCRIPTS, Process

WRONG_VALUES = {
    "mine=1": "Declare your own keys in conf/config.yaml",
    "optimizer.lr=abc": "optimizer.lr=abc must be a number",
    "optimizer.lr=-1": "optimizer.lr=-1 must be a number, at least 0",
    "optimizer.betas=[2,0.9]": "optimizer: Invalid beta",
    "optimizer.eps=abc": "optimizer.eps=abc must be a number",
    "model.width=wide": "model.width=wide must be a whole number",
    "batch.size=0": "batch.size=0 must be a whole number, at least 1",
    "steps=2.5": "steps=2.5 must be",
    "steps=true": "steps=True must be",
    "steps=null epochs=null": "set one",
    "steps=${nothing}": "steps: Interpolation key 'nothing' not found",
    "monitor.mode=maximum": "monitor.mode=maximum must be null or one of min, max",
    "ema=1": "ema=1 must be null or a number above 0 and below 1",
    "steps=inf": "steps=inf must be",
    "clip_norm=nan": "clip_norm=nan must be",
    "freeze=head": "freeze=head must be a list such as [head]",
    "precision=fp8": "one of fp32, bf16, fp16",
    "distributed.nproc=two": "distributed.nproc=two must be",
    "model.widht=3": "model.widht: parts.Net takes no such argument. Did you mean width?",
    "model._target_=parts.Nett": "cannot import parts.Nett",
    "model._target_=nowhere.Net": "No module named 'nowhere'",
    "data.train=0": "data.train is empty",
    "data.val=0": "data.val is empty",
    "freeze=[haed]": "haed matches no parameter",
    "determinism=exact distributed.nproc=2": "makes only 1 for 2 processes; set batch.micro to 12 or less.",
    "every.eval=1epoch": "must be null or a whole number, at least 1 and at most 1e12; or epochs, such as 2ep,",
    "batch.size=1ep": "batch.size=1ep must be a whole number",
    "determinism=exact distributed.strategy=fsdp": "does not work with distributed=fsdp",
    "determinism=exact distributed.sync_batchnorm=true": "does not work with distributed.sync_batchnorm",
    "model._target_=quirks.lazy ema=0.9": "lazy module",
    "data._target_=quirks.loaders": "data.train is a DataLoader",
}
WRONG_OVERRIDES = {
    "optimizer.rl=1": "Unknown key optimizer.rl. Did you mean optimizer.lr?",
    "Steps=1": "Did you mean steps?",
    "optimizer.eps=1e-6": "write +optimizer.eps=",
    "model=covnet": "Did you mean convnet?",
    "writers=[console,tensorbord]": "Did you mean tensorboard?",
    "steps=1,2": "needs -m",
    "steps=[": "Cannot read the override steps=[",
    "steps": "Cannot read the override steps: write it as key=value.",
    "~seed": "has no seed",
    "~model": "The config has no model",
    "~model.width": "needs the argument width",
    "data=streams steps=null": "set steps=",
    "data=streams every.eval=1ep": "every.eval=1ep, but data.train is an IterableDataset",
    "batch=3": "batch=3 is a section, not a value; set batch.size, batch.micro",
}
# One for each place at which a launch checks its input.
WRONG_LAUNCHES = {
    "+batch.sise=1": "Unknown key batch.sise. Did you mean batch.size?",
    "monitor.metric=val/acuracy": "which gives val/loss, val/accuracy, train/loss, train/accuracy, val/samples",
    "init_from=nowhere": "no such file",
    "resume=nowhere": "nowhere is not a run folder",
    "name=../up": "not a folder inside outputs",
    "batch.size=3 distributed.nproc=4": "batch.size=3 is fewer samples than there are processes, 4.",
    "distributed.sync_batchnorm=true distributed.nproc=2": "only on CUDA",
    "distributed=fsdp distributed.blocks=[Blok]": "names Blok",
    "-m optimizer.lr=0.1,abc": "optimizer.lr=abc",
    "-m monitor.metric=val/loss,val/lost": "val/lost is not produced",
    "-m model=net,nett": "Did you mean net?",
}


def assert_rejected(lab, process, message):
    assert message in process.output
    assert len(process.output.splitlines()) <= 2
    assert not lab.outputs.exists()


def assert_short_mistake(message, function):
    with pytest.raises(Mistake) as caught:
        function()
    assert message in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 2


@pytest.fixture
def compose(composer, lab_config):
    """Compose the lab's config with Hydra, in this process."""
    return lambda *overrides: without_hydra(composer.compose(["experiment=lab", *overrides]))


@pytest.mark.parametrize("args", WRONG_VALUES)
def test_a_wrong_value_gets_a_short_message(lab_config, built, args):
    assert_short_mistake(WRONG_VALUES[args], lambda: built(lab_config(*args.split())))


@pytest.mark.parametrize("args", WRONG_OVERRIDES)
def test_a_wrong_override_gets_a_short_message(compose, built, args):
    assert_short_mistake(WRONG_OVERRIDES[args], lambda: built(compose(*args.split())))


@pytest.mark.parametrize("args", WRONG_LAUNCHES)
def test_a_launch_with_a_mistake_prints_a_short_message_and_leaves_no_folder(lab, args):
    assert_rejected(lab, lab.train(*args.split(), expect=2), WRONG_LAUNCHES[args])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_device_that_the_machine_lacks():
    assert_short_mistake("finds no such GPU", lambda: choose_device("cuda", local_rank=0, processes=1))


@pytest.fixture
def with_own_file(compose, tmp_path):
    """Return the lab's checked config, with a file of the user's on top."""

    def check(content):
        (tmp_path / "debug").mkdir()
        (tmp_path / "debug/mine.yaml").write_bytes(content)
        return checked(compose(f"hydra.searchpath=[file://{tmp_path}]", "debug=mine"), OwnKeys(), processes=1)

    return check


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# @package _global_\nevery: {evl: 1}", "Unknown key every.evl. Did you mean every.eval?"),
        (b"# @package _global_\nstep: 1", "Did you mean steps?"),
        (b"steps: 1", "needs `# @package _global_`"),
        (b"steps: 1\n# @package _global_", "needs `# @package _global_`"),
        (b"defaults: [override /model: mlp]", "debug/mine.yaml needs `# @package _global_` as its first line"),
        (b"# @package _global_\nsteps: [1", 'mine.yaml", line 2'),
        (b"# @package _global_\nsteps: 1\nsteps: 2", "duplicate key steps"),
        ("steps: 1".encode("utf-16"), "mine.yaml is not UTF-8"),
    ],
)
def test_a_mistake_in_a_yaml_file(with_own_file, content, message):
    assert_short_mistake(message, lambda: with_own_file(content))


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf# @package _global_\r\nsteps: 1e1\r\nmonitor: {mode: max}\r\n",
        b"# @author: me and you\n"
        + b"# a long story\n" * 50
        + b"\n#@package _global_ # all\nsteps: 10\nmonitor: {mode: max}",
        b"---\n# @package _global_\nsteps: '10'\nmonitor: {mode: MAX}\nclip_norm: None\ncompile: 'False'\ndevice: CPU",
        b"# @package _global_\nsteps: 10\nmonitor: {mode: Max}\nmodel: {width: '16'}\noptimizer: {lr: '2e-2'}",
    ],
    ids=["windows", "comments", "spellings", "arguments"],
)
def test_a_file_as_people_save_it_means_the_same_as_a_clean_one(with_own_file, lab_config, content):
    clean = lab_config("steps=10", "monitor.mode=max")
    assert yaml.safe_dump(as_stored(with_own_file(content))) == yaml.safe_dump(as_stored(clean))


def test_a_number_from_the_environment_is_read_and_never_stored(lab_config, built, monkeypatch):
    monkeypatch.setenv("STEPS", "17")
    stored = as_stored(checked(lab_config("steps=${oc.env:STEPS}"), OwnKeys(), processes=1))
    assert "oc.env:STEPS" in stored["steps"]
    assert built(OmegaConf.create(stored)).data.train.steps == 17


def test_a_missing_extra_names_its_install_command(lab):
    process = Process(SCRIPTS / "without_wandb.py", *LAB, "writers=[wandb]", cwd=lab.path).wait(2)
    assert_rejected(lab, process, 'pip install ".[wandb]"')


def test_hydras_own_flags_work(lab):
    assert "lr: 0.02" in lab.train("--cfg", "job").output
    assert "experiment:" in lab.train("--help").output
    assert not lab.outputs.exists()


def test_a_config_group_of_the_users_own_needs_no_declaring(lab):
    (lab.path / "conf/loss").mkdir(parents=True)
    (lab.path / "conf/loss/focal.yaml").write_text("gamma: 2\n")
    lab.train("name=a", "--config-dir=conf", "+loss=focal", "steps=1", "model=mlp", "writers=[local]", preset=())
    lab.resume("a", "steps=2")
    assert "gamma: 2" in (lab["a"] / "config.yaml").read_text()


def test_a_file_in_config_dir_wins_over_one_of_the_same_name(lab):
    (lab.path / "conf/model").mkdir(parents=True)
    (lab.path / "conf/model/mlp.yaml").write_text("_target_: mine.Net\n")
    assert "mine.Net" in lab.train("--config-dir=conf", "model=mlp", "--cfg=job", preset=()).output
    (lab.path / "conf/config.yaml").write_text("alpha: 1\n")
    assert_rejected(lab, lab.train("--config-dir=conf", preset=(), expect=2), "from a copy of conf/config.yaml")


@pytest.mark.parametrize(
    ("args", "code", "messages"),
    [
        (
            "task._target_=quirks.Headed monitor.metric=val/accuracy name=nan",
            2,
            ["Nothing trains the task's head"],
        ),
        ("task._target_=quirks.EvalOnly monitor.metric=val/extra", 2, ["val/extra needs monitor.mode"]),
        ("task._target_=quirks.EvalOnly monitor.metric=train/extra monitor.mode=min", 1, ["train/extra is not among"]),
        ("model._target_=quirks.lazy monitor.metric=null", 0, ["Run folder"]),
    ],
)
def test_a_set_up_that_would_not_do_what_was_meant_says_so(lab, args, code, messages):
    output = lab.train("steps=5", *args.split(), expect=code).output
    for message in messages:
        assert output.count(message) == 1
    assert "Traceback" not in output
    assert "frozen:" not in output
