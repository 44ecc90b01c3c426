"""Hydra as its users write it, and the limits on what a config may be."""

import shlex
import shutil

import pytest

from scaffold.errors import Mistake
from scaffold.launch.compose import Composer
from tests.harness import LAB, ROOT, Process, assert_same_run


@pytest.mark.parametrize("chdir", [False, True])
@pytest.mark.slow
def test_runtime_values_and_own_resolvers_mean_the_same_in_every_command(lab, reference, monkeypatch, chdir):
    resolver = "import omegaconf\nomegaconf.OmegaConf.register_new_resolver('twice', lambda x: 2 * x)\n"
    (lab.path / "mine.py").write_text(resolver + (ROOT / "train.py").read_text())
    (lab.path / "elsewhere").mkdir()
    monkeypatch.setenv("NOTES", str(lab.path / "notes"))
    note = "+model.note='${hydra:runtime.cwd} ${hydra:runtime.output_dir} ${now:%f} ${twice:4} ${hydra:job.num}'"
    name = "name='w${model.width}_${hydra:runtime.choices.model}'"
    args = "mine.py", *LAB, "model._target_=quirks.NotingNet", note, name, f"hydra.job.chdir={chdir}"

    Process(*args, "stop_at=3", cwd=lab.path).wait(75)
    printed = Process(*args, "stop_at=7", cwd=lab.path).wait(75).output.split("To continue: ")[1]
    Process(*shlex.split(printed)[1:], "stop_at=11", cwd=lab.path).wait(75)
    run = lab["w16_net"]
    Process("../mine.py", f"resume={run}", cwd=lab.path / "elsewhere").wait()
    assert_same_run(run, reference())
    Process("-m", "scaffold", "eval", run, cwd=lab.path / "elsewhere").wait()
    (lab.path / "load.py").write_text(f"import scaffold; scaffold.load_model({str(run)!r})")
    Process("../load.py", cwd=lab.path / "elsewhere").wait()

    lines = [line.split() for line in (lab.path / "notes").read_text().splitlines()]
    assert [line[:5] for line in lines] == [[str(lab.path), str(run), lines[0][2], "8", "0"]] * 6
    assert [line[5] == str(run) for line in lines] == [chdir] * 6


@pytest.mark.slow
def test_a_sweep_with_job_numbers_and_an_interpolated_name_can_be_repeated(lab, reference):
    args = (
        "-m",
        "name='w${model.width}_${data.note}'",
        "+data.note=a,b",
        "seed=${hydra:job.num}",
        "hydra.job.chdir=true",
    )
    lab.train(*args)
    assert lab.train(*args).output.count("already finished") == 2
    assert [run.parent for run in lab.runs()] == [lab["w16_swept"]] * 2
    assert_same_run(lab.runs()[1], reference("seed=1"))


def test_a_folder_named_by_now_is_one_folder(lab):
    lab.train("hydra.run.dir='outputs/${now:%f}'", "steps=1")
    assert list(lab.outputs.iterdir()) == lab.runs() != []


@pytest.mark.parametrize("key", ["data", "writers", "name", "batch.size"])
def test_deleting_a_group_or_a_key_gets_a_message(lab, key):
    output = lab.train(f"~{key}", preset=(), expect=2).output
    assert key in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("sweep", "told"),
    [
        ("seed=shuffle(range(1e12))", "more than the limit of 100,000"),
        ("seed=range(400) steps=range(1,401)", "160,000 points"),
        ("seed=null,null", "would be one job"),
        ("optimizer.lr=1e-3,0.001", "would be one job"),
        ("seed=0,1 average_over=[fold]", "average_over names fold"),
    ],
)
def test_a_sweep_that_cannot_be_right_is_refused(lab, sweep, told):
    assert told in lab.train("-m", *sweep.split(), expect=2).output
    assert not lab.outputs.exists()


def levels(first, next_level):
    return "\n".join([first, *(next_level.format(n=n, m=n - 1) for n in range(1, 40))])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("#" * 2**21, "big.yaml is larger than"),
        ("a: " + "[" * 5000 + "]" * 5000, "big.yaml nests deeper"),
        ("a: &a [*a]", "big.yaml has more than"),
        (levels("l0: &l0 [1]", "l{n}: &l{n} [*l{m}, *l{m}]"), "big.yaml has more than"),
        (levels("l0: x", "l{n}: ${{l{m}}}${{.l{m}}}"), "with interpolations written out"),
    ],
    ids=["size", "depth", "cycle", "aliases", "interpolations"],
)
def test_a_config_past_a_limit_is_refused(tmp_path, text, told):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/big.yaml").write_text(f"# @package _global_\n{text}\n")
    with pytest.raises(Mistake, match=told):
        Composer(config_dir=str(tmp_path)).compose(["experiment=big"])


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        ("optional site: default", None),
        ("site: default", "# @package _global_\npaths: {data: here}\nbatch: {eval: 5}"),
        ("site@paths.more: default", "data: here"),
    ],
)
def test_a_group_of_ones_own_in_any_package_leaves_a_repeat_the_same_run(lab, entry, text):
    (lab.path / "mine/site").mkdir(parents=True)
    config = (ROOT / "conf/config.yaml").read_text().replace("  - debug: null", f"  - {entry}\n  - debug: null")
    (lab.path / "mine/config.yaml").write_text(config)
    if text:
        (lab.path / "mine/site/default.yaml").write_text(text)
    args = "--config-dir", "mine", "name=a", "model=mlp", "steps=2"
    lab.train(*args, "stop_at=1", preset=(), expect=75)
    assert "Changed after" not in lab.train(*args, preset=()).output


def test_a_name_that_a_timed_folder_ignores_is_refused(lab):
    assert (
        "name=a has no effect on hydra.run.dir"
        in lab.train("name=a", "hydra.run.dir='logs/${now:%f}'", expect=2).output
    )
    for folder in ("'logs/${name}/${now:%f}'", "fixed"):
        assert "Warning" not in lab.train("name=a", f"hydra.run.dir={folder}", "steps=1").output


def test_a_target_gets_its_parts_as_recursive_and_convert_say(resumes):
    part = "+model.part={_target_:torch.nn.Linear,out_features:3}"
    resumes("model._target_=quirks.BuildsItsHead", "+model._recursive_=false", "+model._convert_=none", part)


@pytest.mark.parametrize(
    ("setup", "args"),
    [("logging.basicConfig(format='%(name)s says %(message)s')", []), ("", ["hydra/job_logging=default"])],
)
def test_logging_that_is_already_set_up_shows_each_line_once(lab, setup, args):
    (lab.path / "mine.py").write_text(f"import logging\n{setup}\n" + (ROOT / "train.py").read_text())
    said = Process("mine.py", *LAB, "name=a", "steps=1", *args, cwd=lab.path).wait().output
    [line] = [line for line in said.splitlines() if "Starting in" in line]
    assert "scaffold.runs.run" in line and "The run is finished" not in said
    assert (lab["a"] / "train.log").read_text().count("Starting in") == 1


def test_half_a_setting_of_hydras_logging_is_refused(lab):
    assert "Remove hydra.job_logging" in lab.train("+hydra.job_logging.handlers.file.filename=x.log", expect=2).output


def test_a_path_with_an_equals_sign_gets_advice_that_works(lab, reference):
    shutil.copy(reference() / "checkpoints/best/model.pt", lab.path / "epoch=3-step=40.ckpt")
    advice = lab.train("init_from=epoch=3-step=40.ckpt", expect=2).output.split("quote it as ")[1]
    assert "Loaded" in lab.train(*shlex.split(advice), "steps=0").output
