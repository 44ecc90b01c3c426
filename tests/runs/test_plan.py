"""What `plan_launch` decides, on copies of one finished run. Nothing is trained here."""

import json
import shutil
from contextlib import ExitStack

import pytest
import yaml
from omegaconf import OmegaConf

from scaffold.config.check import OwnKeys
from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Status
from scaffold.runs.plan import plan_launch
from tests.harness import ROOT, contents, status

ONE_CYCLE = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.05, "total_steps": "${steps}"}


@pytest.fixture
def run(lab, reference, monkeypatch):
    """A finished run of 20 steps, which has kept the checkpoints of steps 8, 16 and 20."""
    monkeypatch.syspath_prepend(ROOT / "tests/lab")
    return shutil.copytree(reference("checkpoint.keep_every=8"), lab["a"], symlinks=True)


def config_of(run, *overrides):
    config = OmegaConf.load(run / "config.yaml")
    config.merge_with_dotlist(list(overrides))
    return config


def plan(folder, config):
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        return plan_launch(RunFolder(folder), config, OwnKeys(), Status(), stack)


def edit_status(run, **fields):
    (run / "status.json").write_text(json.dumps(status(run) | fields))


def edit_config(run, **keys):
    for path in (run / "config.yaml", run / "launches/1/config.yaml"):
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))


def test_a_new_run_starts_at_step_0_with_a_seed_of_its_own(lab, run):
    config = config_of(run, "seed=null")
    first, second = (plan(lab[name], config) for name in "bc")
    assert config.seed is None  # The plan has a copy.
    assert (first.start_step, first.is_finished, first.status.parent, first.history.number) == (0, False, None, 1)
    assert first.config.seed != second.config.seed


def test_a_finished_run_stays_finished_unless_the_config_asks_for_more(run):
    repeated = plan(run, config_of(run, "seed=-1", "every.log=1"))
    assert (repeated.is_finished, repeated.config.seed) == (True, 0)
    longer = plan(run, config_of(run, f"resume={run}", "steps=30"))
    assert (longer.is_finished, longer.start_step, longer.history.changes) == (False, 20, {"steps": [20, 30]})


def test_a_damaged_checkpoint_is_skipped(run):
    edit_status(run, status="interrupted")
    previous_step = int(sorted(run.glob("checkpoints/step_*"))[-2].name.removeprefix("step_"))
    (run / "checkpoints/step_00000020/model.pt").write_bytes(b"damaged")
    assert plan(run, config_of(run)).start_step == previous_step


def test_a_branch_starts_from_its_parents_checkpoint_and_needs_the_parent_only_once(lab, run):
    config = config_of(run, f"branch_from={run}/checkpoints/step_00000008")
    first = plan(lab["b"], config)
    assert (first.start_step, first.status.parent.folder) == (8, str(run))
    edit_status(lab["b"], launches=status(lab["b"])["launches"] * 2)  # as if the branch had recorded a launch
    shutil.copytree(lab["b"] / "launches/1", lab["b"] / "launches/2")
    OmegaConf.save(config, lab["b"] / "launches/2/config.yaml")
    shutil.rmtree(run)
    assert plan(lab["b"], config).start_step == 8


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("optimizer.lr=0.5 model.width=8", r"different run: (?=.*lr \(0.02 -> 0.5\))(?=.*width \(16 -> 8\))"),
        ("resume=a precision=bf16", "cannot change precision"),
        ("resume=a model._target_=torch.nn.Identity", "cannot change model._target_"),
        ("resume=a epochs=99", "no effect while steps=20"),
    ],
)
def test_a_config_that_cannot_continue_the_run_raises_and_changes_nothing(run, overrides, told):
    before = contents(run)
    with pytest.raises(Mistake, match=told):
        plan(run, config_of(run, *overrides.split()))
    assert contents(run) == before


@pytest.mark.parametrize(
    ("change", "named"), [("optimizer.lr=0.1", "optimizer.lr"), ("steps=30", "schedule.total_steps")]
)
def test_a_change_that_a_torch_scheduler_would_override_raises(run, change, named):
    edit_config(run, schedule=ONE_CYCLE)
    with pytest.raises(Mistake, match=f"cannot change {named}"):
        plan(run, config_of(run, f"resume={run}", change))


@pytest.mark.parametrize("state", ["failed", "running"])
def test_any_key_may_be_corrected_until_the_first_save(run, state):
    edit_status(run, status=state)
    corrected = config_of(run, "model.width=8")
    with pytest.raises(Mistake, match="holds a different run"):
        plan(run, corrected)
    shutil.rmtree(run / "checkpoints")
    edit_status(run, saved=0)
    assert plan(run, corrected).history.changes == {"model.width": [16, 8]}


@pytest.mark.parametrize("stored_seed", [24, "${batch.size}"], ids=["as its value", "as the first release did"])
def test_a_seed_that_is_an_interpolation_continues_the_run_that_stored_it(run, stored_seed):
    edit_config(run, seed=stored_seed)
    repeated = plan(run, config_of(run, "seed=${batch.size}"))
    assert (repeated.is_finished, repeated.config.seed, repeated.history.changes) == (True, 24, {})
    with pytest.raises(Mistake, match=r"different run: seed \("):
        plan(run, config_of(run, "seed=${model.width}"))
