import pytest
import torch
from omegaconf import OmegaConf

from scaffold.building.build import build
from scaffold.building.data import build_source, check_batch_fits_processes
from scaffold.config.check import OwnKeys, checked
from scaffold.launch.compose import Composer, without_hydra
from tests.harness import ROOT

LAB_FOLDER = ROOT / "tests/lab"


@pytest.fixture(scope="session")
def composer():
    return Composer(config_dir=str(LAB_FOLDER / "conf"))


@pytest.fixture(scope="session")
def composed(composer):
    return OmegaConf.to_container(without_hydra(composer.compose(["experiment=lab"])))


@pytest.fixture
def lab_config(composed, monkeypatch):
    """Return the lab's config, read-only, with `key=value` overrides. This is much faster than composing it."""
    monkeypatch.syspath_prepend(LAB_FOLDER)

    def make(*overrides):
        config = OmegaConf.create(composed)
        config.merge_with_dotlist(list(overrides))
        OmegaConf.set_readonly(config, True)
        return config

    return make


@pytest.fixture
def built():
    """Check a config and build its task in this process, as a launch does."""

    def check_and_build(config, own_keys=()):
        processes = 2 if config.distributed.nproc == 2 else 1  # The key itself may be the mistake.
        config = checked(config, OwnKeys(sections=set(own_keys)), processes)
        check_batch_fits_processes(config, processes)
        OmegaConf.set_readonly(config, True)
        return build(config, torch.device("cpu"), build_source(config))

    return check_and_build
