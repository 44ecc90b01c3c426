"""Hydra as its users write it, and the limits on what a config may be."""

import shlex
import shutil

import pytest
from hydra.types import RunMode

from scaffold.errors import Mistake
from scaffold.launch.compose import Composer
from scaffold.launch.preflight import preflight
from tests.harness import LAB, ROOT, Process, assert_same_run, verified


@pytest.mark.parametrize("chdir", [False, True])
@pytest.mark.slow
def test_runtime_values_and_own_resolvers_mean_the_same_in_every_command(lab, reference, monkeypatch, chdir):
    resolver = "import omegaconf\nomegaconf.OmegaConf.register_new_resolver('twice', lambda x: 2 * x)\n"
    net = "def net(**options):\n    import quirks\n    return quirks.NotingNet(**options)\n"
    (lab.path / "own.py").write_text(resolver + net)
    imports_own = f"import sys; sys.path.append({str(lab.path)!r}); import own\n"
    (lab.path / "mine.py").write_text(imports_own + (ROOT / "train.py").read_text())
    (lab.path / "elsewhere").mkdir()
    monkeypatch.setenv("NOTES", str(lab.path / "notes"))
    note = "+model.note='${hydra:runtime.cwd} ${hydra:runtime.output_dir} ${now:%f} ${twice:4} ${hydra:job.num}'"
    name = "name='w${model.width}_${hydra:runtime.choices.model}'"
    args = "mine.py", *LAB, "model._target_=own.net", note, name, f"hydra.job.chdir={chdir}"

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


def test_a_folder_named_by_now_is_one_folder_and_must_use_a_typed_name(lab):
    output = lab.train("name=a", "hydra.run.dir='outputs/${now:%f}'", expect=2).output
    assert "name=a has no effect on hydra.run.dir" in output
    assert "Warning" not in lab.train("name=a", "hydra.run.dir='outputs/${name}${now:%f}'", "steps=1").output
    assert list(lab.outputs.iterdir()) == lab.runs() != []


@pytest.mark.parametrize("key", ["data", "writers", "name", "batch.size"])
def test_deleting_a_group_or_a_key_gets_a_message(lab, key):
    output = lab.train(f"~{key}", preset=(), expect=2).output
    assert key in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("sweep", "told"),
    [
        ("seed=range(400) steps=range(1,401)", "160,000 points"),
        ("seed=null,null", "would be one job"),
        ("optimizer.lr=1e-3,0.001", "would be one job"),
    ],
)
def test_a_grid_that_is_too_large_or_repeats_a_point_raises(sweep, told):
    composer = Composer()
    with pytest.raises(Mistake, match=told):
        preflight(None, composer, composer.compose([], RunMode.MULTIRUN), sweep.split())


@pytest.mark.parametrize(
    ("sweep", "told"),
    [
        ("seed=shuffle(range(1e12))", "more than the limit of 100,000"),
        ("seed=0,1 average_over=[fold]", "average_over names fold"),
    ],
)
def test_a_sweep_that_cannot_be_right_leaves_no_folder(lab, sweep, told):
    assert told in lab.train("-m", *sweep.split(), expect=2).output
    assert not lab.outputs.exists()


def test_hydras_errors_become_short_ones(tmp_path):
    (tmp_path / "debug").mkdir()
    (tmp_path / "debug/headless.yaml").write_text("defaults: [override /model: mlp]")
    (tmp_path / "debug/broken.yaml").write_text("# @package _global_\nsteps: 1\n  seed: 2\n")
    composer = Composer(config_dir=str(tmp_path))
    for override, told in {
        "sed=1": r"Unknown key sed\. Did you mean seed\?$",
        "model=mpl": r"model has no option mpl\.",
        "steps": "Cannot read the override steps: write it as key=value",
        "debug=headless": "debug/headless.yaml needs `# @package _global_`",
        "debug=broken": r"debug/broken.yaml is not valid YAML: .*line 3, column 7$",
        "+hydra.job_logging.handlers.file.filename=x.log": "Remove hydra.job_logging",
    }.items():
        with pytest.raises(Mistake, match=told):
            composer.compose([override])


def levels(first, next_level):
    return "\n".join([first, *(next_level.format(n=n, m=n - 1) for n in range(1, 40))])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("#" * 2**21, "big.yaml is larger than"),
        ("a: " + "[" * 100 + "]" * 100, "big.yaml nests deeper"),
        # Some versions of libyaml give up on this before they have reported any bracket.
        ("a: " + "[" * 5000 + "]" * 5000, "big.yaml (nests deeper|is not valid YAML: .*nesting depth)"),
        ("a: &a [*a]", "big.yaml has more than"),
        (levels("l0: &l0 [1]", "l{n}: &l{n} [*l{m}, *l{m}]"), "big.yaml has more than"),
        (levels("l0: x", "l{n}: ${{l{m}}}${{.l{m}}}"), "with interpolations written out"),
    ],
    ids=["size", "depth", "great depth", "cycle", "aliases", "interpolations"],
)
def test_a_config_past_a_limit_raises(tmp_path, text, told):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/big.yaml").write_text(f"# @package _global_\n{text}\n")
    with pytest.raises(Mistake, match=told):
        Composer(config_dir=str(tmp_path)).compose(["experiment=big"])


def test_groups_of_ones_own_in_any_package_leave_a_repeat_the_same_run(lab):
    options = {"site": "# @package _global_\npaths: {data: here}\nbatch: {eval: 5}", "disk": "data: here"}
    for group, text in options.items():
        (lab.path / "mine" / group).mkdir(parents=True)
        (lab.path / "mine" / group / "default.yaml").write_text(text)
    (lab.path / "mine/local").mkdir()
    entries = "  - optional local: default\n  - site: default\n  - disk@places.more: default\n  - debug: null"
    config = (ROOT / "conf/config.yaml").read_text()
    assert "  - debug: null" in config
    (lab.path / "mine/config.yaml").write_text(config.replace("  - debug: null", entries))
    args = "--config-dir", "mine", "name=a", "model=mlp", "steps=2"
    lab.train(*args, "stop_at=1", preset=(), expect=75)
    assert "Changed after" not in lab.train(*args, preset=()).output


def test_a_target_gets_its_parts_as_recursive_and_convert_say(lab):
    part = "+model.part={_target_:torch.nn.Linear,out_features:3}"
    model = "model._target_=quirks.BuildsItsHead", "+model._recursive_=false", "+model._convert_=none", part
    lab.train("name=a", *model, "steps=2", "stop_at=1", expect=75)
    lab.resume("a")
    assert verified(lab["a"]) == [None, True]


@pytest.mark.parametrize(
    ("setup", "args"),
    [("logging.basicConfig(format='%(name)s says %(message)s')", []), ("", ["hydra/job_logging=default"])],
)
def test_logging_that_is_already_set_up_shows_each_line_once(lab, setup, args):
    (lab.path / "mine.py").write_text(f"import logging\n{setup}\n" + (ROOT / "train.py").read_text())
    said = Process("mine.py", *LAB, "name=a", "hydra.run.dir=fixed", "steps=1", *args, cwd=lab.path).wait().output
    assert "Warning" not in said  # A folder without the time in it need not use the name.
    [line] = [line for line in said.splitlines() if "Starting in" in line]
    assert "scaffold.runs.run" in line and "The run is finished" not in said
    assert (lab.path / "fixed/train.log").read_text().count("Starting in") == 1


def test_a_path_with_an_equals_sign_gets_advice_that_works(lab, reference):
    shutil.copy(reference() / "checkpoints/best/model.pt", lab.path / "epoch=3-step=40.ckpt")
    advice = lab.train("init_from=epoch=3-step=40.ckpt", expect=2).output.split("quote it as ")[1]
    assert "Loaded" in lab.train(*shlex.split(advice), "steps=0").output
