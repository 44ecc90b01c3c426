"""A launch runs each check and shows what it finds. `test_findings.py` has the cases that need no launch."""

import json
import math
import shutil

import pytest

from tests.harness import LAB, ROOT, Process, bits, logged, status, weights

PLAIN = "task._target_=research.Plain"
TWO = "distributed.nproc=2"


def warnings(lab, *args, **options):
    output = lab.train("name=a", *args, **options).output
    return [line for line in output.splitlines() if line.startswith("Warning")]


def refusal(lab, *args, expect=2, **options):
    output = lab.train("name=a", *args, expect=expect, **options).output
    assert "Traceback" not in output
    [line] = [line for line in output.splitlines() if "allow=[" in line]
    return line


def kept(run):
    return [int(path.parent.name[5:]) for path in sorted(run.glob("checkpoints/step_*/keep"))]


LONE = "task._target_=unlike_plain.Lone"


@pytest.mark.parametrize("setting", ["batch.micro=5", pytest.param(f"{TWO} distributed=fsdp", marks=pytest.mark.slow)])
def test_a_loss_that_depends_on_how_the_batch_is_split_stops_the_run_before_any_save(lab, setting):
    assert "Mean(loss * n, n)" in refusal(lab, LONE, "+task.kind=scaled", "every.save=1", *setting.split())
    assert (status(lab["a"])["status"], list(lab["a"].glob("checkpoints/step_*"))) == ("failed", [])
    assert warnings(lab, LONE, "+task.kind=weighted", "steps=2", *setting.split()) == []


def test_a_resume_that_begins_to_split_such_a_loss_stops(lab):
    args = LONE, "+task.kind=scaled"
    assert warnings(lab, *args, "stop_at=2", expect=75) == []
    assert "loss_depends_on_split" in refusal(lab, *args, TWO)


def test_a_run_that_allows_a_finding_is_marked_and_not_averaged_with_others(lab):
    args = LONE, "+task.kind=scaled", "batch.micro=5", "steps=2"
    assert "must be a list of some of" in lab.train(*args, "allow=[loss]", expect=2).output
    [warning] = warnings(lab, *args, "allow=[loss_depends_on_split,untrained]")
    assert warning.startswith("Warning: Allowed as loss_depends_on_split")
    assert status(lab["a"])["allowed"] == ["loss_depends_on_split"]
    shutil.copytree(lab["a"], lab["b"], symlinks=True)
    (lab["b"] / "status.json").write_text(json.dumps(status(lab["a"]) | {"allowed": []}))
    assert [row.get("allowed") for row in json.loads(lab.scaffold("runs", "--json").output)] == [
        "loss_depends_on_split",
        None,
    ]
    assert lab.scaffold("table", "outputs").output.count("loss_depends_on_split") == 1


def test_replicas_that_drift_apart_later_are_saved_and_stop_this_launch_and_the_next(lab):
    args = "task._target_=unlike_plain.EditsWeights", TWO, "every.eval=null", "checkpoint.keep=1"
    assert "After step 8, the ranks' copies of model.head.bias differ" in refusal(lab, *args, expect=1)
    assert kept(lab["a"]) == [4, 8]
    assert "Step 8 was saved after a finding" in refusal(lab, *args)
    lab.train("name=a", *args, "allow=[replicas_differ]")
    assert (kept(lab["a"]), status(lab["a"])["allowed"]) == ([4, 8], ["replicas_differ"])


def test_ranks_that_have_built_different_data_stop(lab):
    found = refusal(lab, PLAIN, "data._target_=unlike_plain.split_by_rank", TWO, "steps=1")
    assert "data.train differs between ranks 0 and 1" in found


def test_shards_that_overlap_stop_the_run(lab):
    found = refusal(lab, PLAIN, "data._target_=unlike_plain.shuffled_files", TWO, "steps=1")
    assert "The shards of data.train overlap" in found


def test_a_test_split_without_labels_stops_the_run_only_if_the_script_would_evaluate_it(lab):
    args = PLAIN, "data._target_=unlike_plain.unlabelled_test", "steps=1"
    assert "data.test could not be evaluated after training: its first batch gives KeyError" in refusal(lab, *args)
    script = (ROOT / "train.py").read_text().replace('run.report("test", ', "print(lambda: ")
    (lab.path / "predicts.py").write_text(script)
    Process("predicts.py", *LAB, *args, cwd=lab.path).wait()


def test_a_batch_size_of_the_data_must_be_that_of_the_run(lab):
    args = PLAIN, "data._target_=unlike_plain.in_order", "steps=1"
    assert "data.batch_size=6 has no effect: a step has batch.size=24" in refusal(lab, *args, "+data.batch_size=6")
    assert warnings(lab, *args, "+data.batch_size=${batch.size}") == []


def test_the_datas_shuffle_and_the_datasets_collate_fn_are_obeyed(lab):
    lab.train("name=a", "task._target_=unlike_plain.Counts", "data._target_=unlike_plain.in_order", "every.log=1")
    firsts = [value for _, name, value in logged(lab["a"]) if name == "train/first"]
    assert firsts[:4] == [0, 24, 48, 12]


def test_a_score_that_is_never_finite_uses_no_patience_and_fails_the_run(lab):
    args = "task._target_=unlike_plain.Undefined", "monitor={metric:val/score,mode:max,patience:1}"
    assert "val/score was never finite" in refusal(lab, *args, "+task.until=99", expect=1)
    assert (status(lab["a"])["status"], status(lab["a"])["saved"]) == ("failed", 20)
    lab.train("name=b", *args, "+task.until=12")
    assert status(lab["b"])["best"]["step"] == 15


def test_what_the_library_has_decided_is_said_once(lab):
    scheduler = "~schedule.warmup", "~schedule.floor", "schedule._target_=torch.optim.lr_scheduler.LinearLR"
    args = "name=a", "task._target_=research.Gambler", "data._target_=research.shaken_data", *scheduler, TWO
    output = lab.train(*args, "stop_at=2", expect=75).output + lab.train(*args, "stop_at=3", expect=75).output
    for words in (
        "data.collate_fn.rng, data.train.",
        "LinearLR is stepped once after each",
    ):
        assert output.count(words) == 1
    assert "Warning" not in output


def test_a_schedule_in_epochs_spans_the_run_or_asks_for_a_unit(lab):
    scheduler = "~schedule.warmup", "~schedule.floor", "schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR"
    args = *scheduler, "steps=null", "epochs=2", "every.log=1"
    assert "Write 2ep or 2steps" in refusal(lab, *args, "+schedule.T_max=2")
    for name, length, steps in (("a", "${epochs}", 12), ("b", "2steps", 2)):
        lab.train(f"name={name}", *args, f"+schedule.T_max={length}")
        rates = [value for _, metric, value in logged(lab[name]) if metric == "train/lr"]
        assert rates == pytest.approx([0.01 * (1 + math.cos(math.pi * done / steps)) for done in range(12)], abs=1e-9)


def test_the_average_warms_up_unless_the_config_says_otherwise(lab):
    [warning] = warnings(lab, "ema=0.99", "steps=12", "ema_warmup=false")
    assert "89% the initial weights after all 12 steps" in warning
    assert "Warning" not in lab.train("name=b", "ema=0.99", "steps=12").output
    assert status(lab["b"])["metrics"]["val/loss"] < 0.8 * status(lab["a"])["metrics"]["val/loss"]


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


COLLECTS = "task._target_=unlike_plain.Collects", TWO, "steps=6", "data.val=48"


def test_a_score_over_one_ranks_samples_stops_the_run_at_its_start_even_if_the_shares_are_equal(lab):
    assert "task.seen has only one rank's samples" in refusal(lab, *COLLECTS, "+task.gathers=false")
    assert not lab["a"].exists()


@pytest.mark.slow
def test_a_score_that_gathers_the_ranks_samples_is_right(lab):
    assert warnings(lab, *COLLECTS, "+task.gathers=true") == []
    assert status(lab["a"])["metrics"]["val/rows"] == 48


def test_an_optimizer_of_another_kind_stops_the_run_at_the_switch(lab):
    args = "task._target_=unlike_plain.Switches", "every.save=2"
    assert "the SGD that replaces the optimizer in mid-run" in refusal(lab, *args, expect=1)
    assert status(lab["a"])["saved"] == 2
    lab.train("name=a", *args, "allow=[optimizer_replaced]", "stop_at=4", expect=75)
    assert "cannot restore the SGD" in lab.resume("a", expect=2).output


def test_a_tuple_in_yaml_is_named(lab):
    assert "optimizer.betas=(0.8, 0.9) is text" in lab.train("optimizer.betas='(0.8, 0.9)'", expect=2).output


def test_a_change_of_the_dataset_that_the_workers_miss_is_named(lab):
    args = "task._target_=unlike_plain.Relabels", "data._target_=unlike_plain.Relabelled", "+data.note=own"
    assert "data.train.x has changed, but the loader's workers" in refusal(lab, *args, "batch.workers=1")


@pytest.mark.slow
def test_an_optimizer_gets_the_same_random_numbers_on_all_ranks(lab, reference):
    args = "optimizer=sgd", "optimizer._target_=unlike_plain.Langevin", "determinism=exact", "batch.micro=6"
    assert warnings(lab, *args, TWO) == []
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
