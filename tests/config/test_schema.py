"""One entry and one commented line make a key, and adding one strands no run."""

import re
import shutil

import pytest
import yaml

from scaffold.base.formats import flatten
from scaffold.config.schema import DEFAULTS, KEYS
from tests.harness import LAB, ROOT, assert_same_run, status


def documented_keys():
    primary = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
    distributed = yaml.safe_load((ROOT / "conf/distributed/ddp.yaml").read_text())
    keys = flatten(primary | {"distributed": distributed})
    return {key: value for key, value in keys.items() if key.split(".")[0] not in ("defaults", "hydra", "writers")}


def test_the_shipped_config_has_each_key_of_the_schema_with_its_default():
    """If you have made this project yours, and changed conf/config.yaml, delete this test."""
    assert documented_keys() == {name: key.default for name, key in KEYS.items()}


def test_each_default_is_of_its_keys_type():
    for name, key in KEYS.items():
        assert repr(key.type.parse(key.default)) == repr(key.default), name


@pytest.mark.parametrize("file", ["config.yaml", "distributed/ddp.yaml"])
def test_each_key_has_a_comment(file):
    text = (ROOT / "conf" / file).read_text()
    for name in KEYS:
        if name.startswith("distributed.") == file.startswith("distributed"):
            assert re.search(rf"^ *{name.rpartition('.')[2]}: .* # \w", text, re.M), name


@pytest.fixture
def conf(lab):
    """The user's own copy of conf/, and the arguments that launch the lab's experiment from it."""
    shutil.copytree(ROOT / "conf", lab.path / "conf")
    return lab.path / "conf", (f"--config-path={lab.path / 'conf'}", *LAB)


def rewrite(path, change):
    content = yaml.safe_load(path.read_text())
    change(content)
    path.write_text(yaml.safe_dump(content, sort_keys=False))


def test_a_conf_folder_with_none_of_the_keys_gets_them_all_and_can_override_them(lab, reference, conf):
    folder, preset = conf
    rewrite(folder / "config.yaml", lambda config: [config.pop(key, None) for key in DEFAULTS])
    (folder / "distributed/ddp.yaml").write_text("strategy: ddp\n")
    lab.train("name=a", "clip_norm=0.5", "distributed.timeout=60", preset=preset)
    assert_same_run(lab["a"], reference("clip_norm=0.5"))


@pytest.mark.parametrize("how", ["repeat", "resume"])
def test_a_run_stored_without_some_keys_continues_with_their_defaults(lab, reference, how):
    lab.train("name=a", "stop_at=7", expect=75)
    rewrite(lab["a"] / "config.yaml", lambda config: [config.pop(key) for key in ("ema", "diagnose", "distributed")])
    assert "ema (None -> 0.9)" in lab.train("name=a", "ema=0.9", expect=2).output
    assert "val/loss" in lab.scaffold("eval", lab["a"]).output
    lab.train("name=a") if how == "repeat" else lab.resume("a")
    assert_same_run(lab["a"], reference())
    assert status(lab["a"])["launches"][1]["changes"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["repeat", "resume"])
def test_keys_and_groups_that_the_user_declares_later_strand_no_run(lab, reference, conf, how):
    folder, preset = conf
    lab.train("name=a", "stop_at=7", preset=preset, expect=75)
    (folder / "loss").mkdir()
    (folder / "loss/focal.yaml").write_text("gamma: 2\n")
    rewrite(folder / "config.yaml", lambda config: config["defaults"].insert(1, {"loss": "focal"}))
    rewrite(folder / "config.yaml", lambda config: config.update(plots={"every": 5}))
    assert "plots.every (5 -> 6)" in lab.train("name=a", "plots.every=6", preset=preset, expect=2).output
    lab.train("name=a", preset=preset) if how == "repeat" else lab.resume("a", preset[0])
    assert_same_run(lab["a"], reference())
    stored = yaml.safe_load((lab["a"] / "config.yaml").read_text())
    assert (stored["plots"], stored["loss"]) == ({"every": 5}, {"gamma": 2})


def test_spelling_out_an_arguments_default_is_no_change(lab, reference):
    lab.train("name=a", "stop_at=7", expect=75)
    assert "optimizer.amsgrad (None -> True)" in lab.train("name=a", "+optimizer.amsgrad=true", expect=2).output
    lab.train("name=a", "+optimizer.amsgrad=false", "+optimizer.eps=1e-8")
    assert_same_run(lab["a"], reference())
