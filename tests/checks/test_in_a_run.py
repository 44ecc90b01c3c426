"""A launch runs each check and shows what it finds. `test_findings.py` has the cases that need no launch."""

import pytest

from tests.harness import bits, logged, status, weights

PLAIN = "task._target_=research.Plain"
TWO = "distributed.nproc=2"


def warnings(lab, *args, **options):
    output = lab.train("name=a", *args, **options).output
    return [line for line in output.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize("setting", ["batch.eval=5", pytest.param(f"{TWO} distributed=fsdp", marks=pytest.mark.slow)])
def test_a_loss_that_depends_on_how_the_batch_is_split_is_named(lab, setting):
    [warning] = warnings(lab, "task._target_=unlike_plain.Lone", "+task.kind=weighted", "steps=2", *setting.split())
    assert "Mean(loss * n, n)" in warning


def test_replicas_that_have_drifted_apart_are_named_once_at_the_next_save(lab):
    [warning] = warnings(lab, "task._target_=unlike_plain.EditsWeights", TWO, "every.eval=null")
    assert "After step 8, the ranks' copies of model.head.bias differ" in warning


def test_ranks_that_have_built_different_data_are_named(lab):
    [warning] = warnings(lab, PLAIN, "data._target_=unlike_plain.split_by_rank", TWO, "steps=1")
    assert "data.train differs between ranks 0 and 1" in warning


def test_shards_that_overlap_are_named(lab):
    [warning] = warnings(lab, PLAIN, "data._target_=unlike_plain.shuffled_files", TWO, "steps=1")
    assert "The shards of data.train overlap" in warning


def test_what_the_library_has_decided_is_said_once(lab):
    scheduler = "~schedule.warmup", "~schedule.floor", "schedule._target_=torch.optim.lr_scheduler.LinearLR"
    args = "name=a", "task._target_=research.Gambler", "data._target_=research.shaken_data", *scheduler, TWO
    output = lab.train(*args, "stop_at=2", expect=75).output + lab.train(*args, "stop_at=3", expect=75).output
    for words in (
        "data.collate_fn.rng, data.train.",
        "LinearLR is stepped once after each",
        "all ranks get the same random numbers",
    ):
        assert output.count(words) == 1
    assert "Warning" not in output


def test_a_schedule_in_epochs_and_an_average_of_the_first_weights_are_warned_of(lab):
    scheduler = "~schedule.warmup", "~schedule.floor", "schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR"
    period, average = warnings(lab, *scheduler, "+schedule.T_max=${epochs}", "steps=null", "epochs=2", "ema=0.99")
    assert "schedule.T_max is the number of epochs, but a schedule counts steps" in period
    assert "89% the initial weights after all 12 steps. Set ema_warmup=true" in average


@pytest.mark.parametrize(
    ("setting", "code", "words"),
    [
        (f"model._target_=unlike_plain.Sparse {TWO}", 2, "table.weight has sparse gradients"),
        ("task._target_=unlike_plain.AddsAGroup", 1, "does not support `add_param_group`. Create each parameter"),
        ("task._target_=unlike_plain.Slope", 2, "Put those lines in `with torch.enable_grad():`"),
        ("task._target_=unlike_plain.CountsSteps", 1, "`step` is taken, so rename this int. The reserved names are"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(lab, setting, code, words):
    output = lab.train(*setting.split(), expect=code).output
    assert words in output
    assert "Traceback" not in output


def test_each_method_that_asks_for_its_split_is_told(lab):
    data = "data._target_=datasets_in_use.make", "+data.note=named_sets", "monitor.metric=val/odd/loss"
    lab.train("name=a", "task._target_=unlike_plain.KnowsItsSplit", *data, "steps=1")
    metrics = status(lab["a"])["metrics"]
    assert metrics["train/letters"] == len("train")
    for split in ("val/clean", "val/odd", "test/far"):
        assert [metrics[f"{split}/{name}"] for name in ("letters", "summarized", "illustrated")] == [len(split)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("samples", [0, 7])
def test_a_task_without_a_dataset_is_evaluated_ranked_and_resumed(lab, resumes, samples):
    resumes(
        "task._target_=unlike_plain.Scored", "data=none", f"+data.val_samples={samples}", "monitor.metric=val/error"
    )
    errors = {step: value for step, name, value in logged(lab["a"]) if name == "val/error"}
    assert list(errors) == [5, 10, 15, 20]
    assert status(lab["a"])["best"]["step"] == min(errors, key=errors.get)
    assert status(lab["a"])["metrics"].get("val/made", 0) == samples


@pytest.mark.parametrize("gathers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_score_over_one_ranks_samples_is_named(lab, gathers):
    found = warnings(lab, "task._target_=unlike_plain.Collects", f"+task.gathers={gathers}", TWO, "steps=6")
    assert ["task.seen has only one rank's samples" in line for line in found] == [True] * (not gathers)


def test_an_optimizer_of_another_kind_is_named_as_it_comes_and_at_the_resume(lab):
    [warning] = warnings(lab, "task._target_=unlike_plain.Switches", "stop_at=4", expect=75)
    assert warning.removeprefix("Warning: ") in lab.resume("a", expect=2).output
    assert "the SGD that has replaced an optimizer" in warning


def test_a_tuple_in_yaml_is_named(lab):
    assert "optimizer.betas=(0.8, 0.9) is text" in lab.train("optimizer.betas='(0.8, 0.9)'", expect=2).output


def test_a_change_of_the_dataset_that_the_workers_miss_is_named(lab):
    args = "task._target_=unlike_plain.Relabels", "data._target_=unlike_plain.Relabelled", "+data.note=own"
    [warning] = warnings(lab, *args, "batch.workers=1", "steps=5")
    assert "data.train.x has changed, but the loader's workers" in warning


@pytest.mark.slow
def test_an_optimizer_gets_the_same_random_numbers_on_all_ranks(lab, reference):
    args = "optimizer=sgd", "optimizer._target_=unlike_plain.Langevin", "determinism=exact", "batch.micro=6"
    assert warnings(lab, *args, TWO) == []
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
