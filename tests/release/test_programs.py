"""A clone that keeps a release's train.py and conf/ trains with today's package."""

import math
import pkgutil
import re
import shutil

import pytest

from tests.harness import ROOT, Process, logged, status
from tests.release.kinds import RELEASES

OLDEST, *_, NEWEST = RELEASES


@pytest.fixture
def train(lab, unpack):
    def launch(release, *overrides):
        unpack(release, "program")
        shutil.copytree(ROOT / "scaffold", lab.path / "scaffold")
        short = "name=a", "device=cpu", "diagnose.eval_batches=1"
        Process(lab.path / "train.py", *short, *overrides, cwd=lab.path, project=lab.path).wait()
        assert status(lab["a"])["status"] == "finished"

    return launch


def targets_in(conf):
    text = "".join(path.read_text("utf-8") for path in conf.rglob("*.yaml"))
    return set(re.findall(r"_target_: (scaffold[\w.]+)", text))


@pytest.mark.parametrize("release", RELEASES)
def test_each_target_in_the_releases_conf_exists(lab, unpack, release):
    unpack(release, "program")
    targets = targets_in(lab.path / "conf")
    assert len(targets) > 10
    for target in targets - targets_in(ROOT / "conf"):  # Other tests build today's, some of which need an extra.
        assert callable(pkgutil.resolve_name(target)), target


@pytest.mark.parametrize("release", [OLDEST, pytest.param(NEWEST, marks=pytest.mark.slow)])
def test_the_default_experiment_learns_and_takes_keys_that_an_older_conf_lacks(lab, train, release):
    train(release, "steps=12", "every.log=4", "evaluate_first=true", "max_minutes=5")
    losses = {step: value for step, name, value in logged(lab["a"]) if name == "train/loss"}
    assert losses[12] < losses[4]
    assert [step for step, name, _ in logged(lab["a"]) if name == "val/loss"] == [0, 12]


@pytest.mark.slow
@pytest.mark.parametrize("release", [OLDEST, NEWEST])
@pytest.mark.parametrize("experiment", ["gan", "char_lm data.path=text.txt task.sample_length=5"])
def test_the_other_experiments_train(lab, train, release, experiment):
    (lab.path / "text.txt").write_text((ROOT / "LICENSE").read_text() * 4)
    train(release, *f"experiment={experiment}".split(), "steps=2")
    assert math.isfinite(status(lab["a"])["best"]["val/loss"])
