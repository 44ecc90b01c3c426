"""Runs that the releases stored can be listed, evaluated, exported, loaded and resumed. store.py made them."""

import json
import os
import shutil

import pytest
import torch
from torch.utils.data import default_collate

import scaffold
from tests.harness import status, verified
from tests.release import stored_experiment
from tests.release.kinds import EXPERIMENT, KINDS, RELEASES, STOP, final_state, jobs_in, rounding

# Another CPU may round differently. One lost piece of state moves the weights by a hundred times as much or more.
TOLERANCE = {"rtol": 0, "atol": 0} if "BITWISE_ARCHIVES" in os.environ else {"rtol": 1e-4, "atol": 1e-5}
QUICK = [("0.1", "ema"), ("0.3", "objects_and_mixture")]


def stored_runs():
    for release in RELEASES:
        for name, kind in KINDS.items():
            if kind.exists_in(release):
                yield pytest.param(release, name, marks=[] if (release, name) in QUICK else [pytest.mark.slow])


@pytest.fixture
def stored(lab, unpack, monkeypatch):
    """Unpacks a stored run beside its code. Returns what the release reached without stopping."""

    def prepare(release, name):
        unpack(release, name)
        shutil.copy(EXPERIMENT, lab.path)
        monkeypatch.chdir(lab.path)
        monkeypatch.syspath_prepend(lab.path)
        return torch.load(lab.path / "expected.pt", weights_only=True)

    return prepare


def assert_ends_as_expected(run, expected):
    assert status(run)["status"] == "finished"
    found = final_state(run)
    found["logged"] = {name: found["logged"].get(name) for name in expected["logged"]}  # Later releases log more.
    torch.testing.assert_close(found, expected, **TOLERANCE)


def mean_logit(model):
    """Return the metric val/logit, computed without the library."""
    samples = default_collate(stored_experiment.Data().val)
    return model.eval()(samples["x"])[:, 0].mean().item()


def assert_opens(lab, run, address):
    """The run is listed, and its best checkpoint gives the metrics that the release recorded for it."""
    best = status(run)["best"]
    listing = lab.scaffold("runs", address).output
    assert "interrupted" in listing and f"{STOP}/12" in listing

    # The loss of "earlier_rules" depends on the micro-batches, so they must be as large as they were.
    size = f"batch.eval={8 // status(run)['launches'][-1]['processes']}"
    metrics = json.loads(lab.scaffold("eval", address, size, "--json").output.splitlines()[-1])
    assert metrics["val/loss"] == pytest.approx(best["val/loss"], abs=1e-5)

    assert mean_logit(scaffold.load_model(address)) == pytest.approx(best["val/logit"], abs=1e-5)

    lab.scaffold("export", address, "exported.pt")
    exported = stored_experiment.Net()
    exported.load_state_dict(torch.load(lab.path / "exported.pt", weights_only=True))
    assert mean_logit(exported) == pytest.approx(best["val/logit"], abs=1e-5)


@pytest.mark.parametrize(("release", "name"), list(stored_runs()))
def test_a_stored_run_opens_and_resumes_to_where_its_release_got_without_stopping(lab, stored, release, name):
    expected = stored(release, name)
    is_mirror = (lab.path / "bucket").exists()
    before = jobs_in(lab.path / "bucket/a" if is_mirror else lab["a"])
    first_job = next(iter(before.values()))
    assert_opens(lab, first_job, first_job.as_uri() if is_mirror else first_job)

    if KINDS[name].repeats_command:
        lab.train("name=a", *KINDS[name].arguments(release), preset=(), SAMPLES="samples.txt")
    else:
        lab.resume("a", SAMPLES="samples.txt")

    samples = sorted((lab.path / "samples.txt").read_text().splitlines())
    assert samples == [line for line in expected["samples"] if int(line.split()[0]) > STOP]
    assert jobs_in(lab["a"]).keys() == expected["jobs"].keys()
    for job_name, job in jobs_in(lab["a"]).items():
        assert_ends_as_expected(job, expected["jobs"][job_name])
        if rounding() != expected["rounding"]:
            continue  # The stored fingerprint is a hash of another machine's floats.
        # 0.1 stored no fingerprint, and that of 0.3 leaves out a module inside a helper object.
        if release == "0.1" or (release, name) == ("0.3", "objects_and_mixture"):
            assert verified(job)[-1] is None
        elif name == "unfrozen_and_sampler":  # Its fingerprint may hash the optimizer's state in an older order.
            assert verified(job)[-1] is not False
        else:
            assert verified(job)[-1] is True


@pytest.mark.slow
@pytest.mark.parametrize("release", [each for each in RELEASES if KINDS["branch_and_workers"].exists_in(each)])
def test_a_finished_stored_run_can_be_branched_from(lab, stored, release):
    expected = stored(release, "branch_and_workers")
    lab.train("name=b", *KINDS["branch_and_workers"].arguments(release), preset=())
    assert_ends_as_expected(lab["b"], expected["jobs"]["."])


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_sweep_takes_a_new_swept_key_and_keeps_its_jobs(lab, stored, release):
    expected = stored(release, "sweep")
    lab.train("name=a", "clip_norm=null,1", *KINDS["sweep"].arguments(release), preset=())
    assert len(jobs_in(lab["a"])) == 4
    for name, state in expected["jobs"].items():
        assert [launch["step"] for launch in status(lab["a"] / name)["launches"]] == [0, STOP]
        assert_ends_as_expected(lab["a"] / name, state)
    assert "best job is" in lab.scaffold("eval", lab["a"]).output
