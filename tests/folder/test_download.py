"""A run at a URL is downloaded only as far as it is used, and messages name its URL."""

import json
import pickle
import shutil

import pytest

import scaffold
from scaffold.base.remote import Remote
from scaffold.building.pretrained import hash_of_weights, open_weights
from scaffold.building.stored import read_whole_checkpoint
from scaffold.commands import runs, table
from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder, open_run
from tests.harness import bits, contents, status, weights

OLDER = "checkpoints/step_00000016"


@pytest.fixture
def url(lab, reference):
    shutil.copytree(reference(), lab["a"], ignore=shutil.ignore_patterns("best", "latest"))  # A store has no links.
    return f"file://{lab['a']}"


@pytest.fixture
def downloaded(monkeypatch):
    """The name of each file that is downloaded."""
    names = []
    get = Remote.get

    def noting_get(remote, name, path):
        names.append(name)
        get(remote, name, path)

    monkeypatch.setattr(Remote, "get", noting_get)
    return names


def in_checkpoints(names):
    return sorted(name for name in names if "checkpoints/" in name)


def test_runs_and_table_download_no_checkpoint_and_give_the_url_and_the_whole_size(lab, url, downloaded, capsys):
    runs.main([f"file://{lab.outputs}", "--json"])
    [row] = json.loads(capsys.readouterr().out)
    assert (row["run"], row["run/bytes"]) == (url, sum(map(len, contents(lab["a"]).values())))
    assert sorted(downloaded) == ["a/config.yaml", "a/status.json"]
    table.main([url])
    assert in_checkpoints(downloaded) == []


def test_load_model_downloads_only_the_weights(lab, url, downloaded):
    model = scaffold.load_model(f"{url}/{OLDER}/")
    assert bits(model.state_dict()) == bits(weights(lab["a"], "step_00000016"))
    assert in_checkpoints(downloaded) == [f"{OLDER}/checkpoint.json", f"{OLDER}/model.pt"]


def test_a_checkpoint_is_downloaded_when_it_is_asked_for_and_no_other(lab, url, downloaded):
    with open_run(url) as location:
        run = pickle.loads(pickle.dumps(RunFolder.existing(location)))  # as rank 0 sends it to the others
        assert run.checkpoints.steps() == RunFolder(lab["a"]).checkpoints.steps()
        assert in_checkpoints(downloaded) == []
        assert read_whole_checkpoint(run, 16)["progress"]["step"] == 16
    assert in_checkpoints(downloaded) == sorted(f"{OLDER}/{path.name}" for path in (lab["a"] / OLDER).iterdir())


def test_the_hash_of_a_checkpoint_needs_only_its_manifest(lab, url, downloaded):
    best = f"checkpoints/step_{status(lab['a'])['best']['step']:08d}"
    with open_weights(url) as remote, open_weights(str(lab["a"])) as local:
        assert remote.address == f"{url}/{best}"
        assert hash_of_weights(remote) == hash_of_weights(local)
    assert in_checkpoints(downloaded) == [f"{best}/checkpoint.json"]


def test_an_error_names_the_url(lab, url):
    (lab["a"] / OLDER / "model.pt").write_bytes(b"")
    with pytest.raises(Mistake) as error:
        scaffold.load_model(url, 16)
    assert str(error.value) == f"{url}/{OLDER} is damaged: model.pt does not match its checksum."
