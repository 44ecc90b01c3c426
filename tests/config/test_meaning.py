"""Keys whose meaning the library works out: which way a metric improves, and what a schedule's number counts."""

import pytest
from omegaconf import OmegaConf

from scaffold.config.monitor import mode_from_name
from scaffold.config.schedule_units import find_counts_without_unit, with_epochs_as_whole_run
from tests.harness import logged, status

MODES = {
    "min": "val/loss val/dice_loss train/critic_loss val/WER val/word_error_rate val/accuracy/loss val/ppl",
    "max": "val/accuracy val/top1_acc val/F1 val/mIoU val/dice val/recall/3 val/mAP50 val/lossy/auroc val/r2",
    None: "val/score val/distance val/neg_loss val/accuracy_drop val/lossless val/acceleration val/dice_error",
}


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_follows_from_a_name_only_if_that_leaves_no_doubt(mode):
    assert {name: mode_from_name(name) for name in MODES[mode].split()} == dict.fromkeys(MODES[mode].split(), mode)


def test_an_accuracy_is_maximized_also_in_a_sweep_and_a_mode_from_elsewhere_cannot_reverse_it(lab):
    output = lab.train("-m", "name=s", "monitor.metric=val/accuracy", "optimizer.lr=0,0.02").output
    assert "Best checkpoint" in output and "0.02" in output.partition("Best checkpoint")[2].splitlines()[0]
    for run in lab.runs():
        assert status(run)["best"]["val/accuracy"] == max(row[2] for row in logged(run) if row[1] == "val/accuracy")

    lab.train("name=a", "monitor.mode=min", "steps=5")
    branch = "name=b", "branch_from=outputs/a", "steps=10", "monitor.metric=val/accuracy"
    assert "would have the worst val/accuracy" in lab.train(*branch, preset=(), expect=2).output
    lab.train(*branch, "monitor.mode=min", preset=())


TORCH = "torch.optim.lr_scheduler."


def config_of(schedule, steps=None):
    target, arguments = schedule
    return OmegaConf.create({"steps": steps, "epochs": 30, "drop": 5, "schedule": {"_target_": target} | arguments})


@pytest.mark.parametrize(
    ("schedule", "steps", "keys"),
    [
        ((f"{TORCH}StepLR", {"step_size": 10}), None, ["step_size"]),
        ((f"{TORCH}StepLR", {"step_size": 10}), "30ep", ["step_size"]),
        ((f"{TORCH}StepLR", {"step_size": "${drop}"}), None, ["step_size"]),
        ((f"{TORCH}MultiStepLR", {"milestones": [15, "25ep"]}), None, ["milestones.0"]),
        ((f"{TORCH}ExponentialLR", {"gamma": 0.9}), None, ["gamma"]),
        (("scaffold.training.schedules.stepwise", {"every": 10}), None, ["every"]),
        ((f"{TORCH}ChainedScheduler", {"schedulers": [{"total_iters": 5}]}), None, ["schedulers.0.total_iters"]),
        ((f"{TORCH}StepLR", {"step_size": 10}), 600, []),
        ((f"{TORCH}StepLR", {"step_size": 31, "last_epoch": 3}), None, []),
        ((f"{TORCH}StepLR", {"step_size": "10steps"}), None, []),
        ((f"{TORCH}ExponentialLR", {"gamma": 0.995}), None, []),
        ((f"{TORCH}CosineAnnealingWarmRestarts", {"T_0": "${epochs}", "T_mult": 2}), None, []),
        ((f"{TORCH}OneCycleLR", {"epochs": 30, "steps_per_epoch": "1ep"}), None, []),
        ((f"{TORCH}ReduceLROnPlateau", {"patience": 3}), None, []),
    ],
)
def test_a_number_that_seems_to_count_epochs_needs_a_unit(schedule, steps, keys):
    findings = find_counts_without_unit(config_of(schedule, steps), 600)
    assert [finding.message.partition("=")[0] for finding in findings] == [f"schedule.{key}" for key in keys]


def test_epochs_stay_epochs_for_a_scheduler_that_is_told_their_length():
    config = config_of((f"{TORCH}OneCycleLR", {"epochs": "${epochs}", "steps_per_epoch": 20}), steps=600)
    assert with_epochs_as_whole_run(config).schedule.epochs == 30
