"""The schema agrees with conf/, and older conf/ folders and stored runs keep working when a key is added."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from scaffold.base.formats import flatten
from scaffold.config.changes import accepted_changes, as_stored
from scaffold.config.check import OwnKeys, checked
from scaffold.config.schema import DEFAULTS, FREE, KEYS
from scaffold.errors import Mistake
from scaffold.launch.compose import Composer, without_hydra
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


def test_an_older_conf_folder_that_lacks_keys_gets_their_defaults_and_can_override_them(conf, lab_config):
    folder, _ = conf
    rewrite(folder / "config.yaml", lambda config: [config.pop(key, None) for key in DEFAULTS])
    (folder / "distributed/ddp.yaml").write_text("strategy: ddp\n")
    overrides = "clip_norm=0.5", "distributed.timeout=60"
    composer = Composer(config_path=str(folder), config_dir=LAB[1])
    config = without_hydra(composer.compose(["experiment=lab", *overrides]))
    assert checked(config, composer.own_keys, processes=1) == lab_config(*overrides)


def test_a_run_stored_without_some_keys_continues_with_their_defaults(lab, reference):
    def remove_keys():
        for path in (lab["a"] / "config.yaml", *lab["a"].glob("launches/*/config.yaml")):
            rewrite(path, lambda config: [config.pop(key, None) for key in ("ema", "diagnose", "distributed")])

    lab.train("name=a", "stop_at=7", expect=75)
    remove_keys()
    assert "ema (None -> 0.9)" in lab.train("name=a", "ema=0.9", expect=2).output
    assert "val/loss" in lab.scaffold("eval", lab["a"]).output
    lab.resume("a", "stop_at=9", expect=75)
    remove_keys()
    lab.train("name=a")
    assert_same_run(lab["a"], reference())
    assert [launch["changes"] for launch in status(lab["a"])["launches"]] == [{}, {}, {}]


@pytest.mark.slow
def test_a_run_continues_after_the_user_declares_more_keys_and_groups(lab, reference, conf):
    folder, preset = conf
    lab.train("name=a", "stop_at=7", preset=preset, expect=75)
    (folder / "loss").mkdir()
    (folder / "loss/focal.yaml").write_text("gamma: 2\n")
    rewrite(folder / "config.yaml", lambda config: config["defaults"].insert(1, {"loss": "focal"}))
    rewrite(folder / "config.yaml", lambda config: config.update(plots={"every": 5}))
    assert "plots.every (5 -> 6)" in lab.train("name=a", "plots.every=6", preset=preset, expect=2).output
    lab.resume("a", preset[0], "stop_at=9", expect=75)
    for path in (lab["a"] / "config.yaml", lab["a"] / "launches/2/config.yaml"):  # The repeat must find them new too.
        rewrite(path, lambda config: [config.pop(key) for key in ("plots", "loss")])
    lab.train("name=a", preset=preset)
    assert_same_run(lab["a"], reference())
    stored = yaml.safe_load((lab["a"] / "config.yaml").read_text())
    assert (stored["plots"], stored["loss"]) == ({"every": 5}, {"gamma": 2})


def test_spelling_out_an_arguments_default_is_no_change(lab_config):
    def changes(*overrides):
        return accepted_changes(as_stored(lab_config()), lab_config(*overrides), OwnKeys(), Path("a"), False, {FREE})

    assert changes("optimizer.amsgrad=false", "optimizer.eps=1e-8") == {}
    with pytest.raises(Mistake, match=re.escape("optimizer.amsgrad (None -> True)")):
        changes("optimizer.amsgrad=true")
