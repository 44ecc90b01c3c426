"""What earlier releases did not record is worked out from the rest of a run's folder."""

import shutil

import pytest
import yaml
from omegaconf import OmegaConf

from scaffold.folder.folder import RunFolder
from scaffold.folder.upgrade import first_batch_sizes, parent_config_of_old_branch


def set_key(path, key, value):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {key: value}))


def test_the_batch_size_comes_from_the_config():
    assert first_batch_sizes({"batch": {"size": 24}}) == [[1, 24]]
    assert first_batch_sizes(OmegaConf.create({"size": 8, "batch": {"size": "${size}"}})) == [[1, 8]]
    assert first_batch_sizes({}) == []


@pytest.mark.parametrize(("fate", "steps"), [("kept", 99), ("deleted", 20), ("replaced", 20), ("launched again", 20)])
def test_an_old_branch_takes_its_parents_config_only_if_the_parent_is_unchanged(lab, reference, fate, steps):
    parent, branch = RunFolder(lab["a"]), RunFolder(lab["b"])
    for run in (parent, branch):
        shutil.copytree(reference(), run.path)
    set_key(parent.path / "config.yaml", "steps", 99)
    set_key(branch.path / "config.yaml", "branch_from", str(parent.path))
    status = parent.status()
    launch = status.launches[0]
    branch_status = status.for_branch(str(parent.path), step=20, launches=1).running(launch.replace(time="3000"))
    if fate == "deleted":
        shutil.rmtree(parent.path)
    elif fate == "replaced":
        parent.write_status(status.replace(id="another"))
    elif fate == "launched again":
        parent.write_status(status.running(launch.replace(time="3001")))
    assert parent_config_of_old_branch(branch, branch_status)["steps"] == steps
