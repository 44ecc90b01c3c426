"""Splits by name, outputs of any shape, and ranks that have unequal work."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path

import imageio.v3 as imageio
import pytest
import torch
from torch import nn

from scaffold.errors import Mistake
from scaffold.training import EvalBatches, Recipe, Task, evaluate
from scaffold.training.task import check_names
from tests.harness import logged, on_ranks, status, weights


def summarized(outputs_of, samples, size, **options):
    """What `summarize` is given, when a micro-batch's outputs are `outputs_of(its numbers)`."""

    class Collect(Task):
        def forward(self, batch):
            return {"loss": 0.0, "outputs": outputs_of(batch)}

        def summarize(self, outputs):
            self.given = outputs
            return {}

    task = Collect(nn.Linear(1, 1), Recipe(partial(torch.optim.SGD)))
    evaluate(task, EvalBatches(range(samples), size, **options))
    return task.given


def as_lists(value):
    return json.loads(json.dumps(value, default=torch.Tensor.tolist))


PER_SAMPLE = {
    "detections": lambda n: {"boxes": torch.full((n % 3, 2), n)},
    "token lists": lambda n: list(range(n)),
    "generated ids": torch.arange,
    "one tensor each": lambda n: torch.full((5,), n),
}


@pytest.mark.parametrize("kind", PER_SAMPLE)
@pytest.mark.parametrize(("samples", "size"), [(12, 4), (10, 4), (6, 2), (3, 8)])
def test_a_list_with_an_entry_a_sample_arrives_whole_beside_a_column(kind, samples, size):
    entry = PER_SAMPLE[kind]
    entries, numbers = summarized(lambda batch: ([entry(n) for n in batch.tolist()], batch), samples, size)
    assert as_lists(entries) == as_lists([entry(n) for n in range(samples)])
    assert numbers.tolist() == list(range(samples))


def test_ids_padded_to_each_micro_batchs_longest_arrive_as_rows():
    rows = summarized(lambda batch: {"ids": batch[:, None].expand(-1, batch.max())}, 5, 2)["ids"]
    assert as_lists(rows) == [[0], [1], [2, 2, 2], [3, 3, 3], [4, 4, 4, 4]]


@pytest.mark.parametrize("size", [2, 3])
def test_a_tuple_is_columns_and_a_list_is_samples_whatever_their_shapes(size):
    assert as_lists(summarized(lambda batch: (batch, -batch), 6, size)) == [[*range(6)], [*range(0, -6, -1)]]
    square = summarized(lambda batch: [n.expand(size) for n in batch], 6, size)
    assert as_lists(square) == [[n] * size for n in range(6)]


@pytest.mark.parametrize(
    ("outputs_of", "words"),
    [(lambda batch: [batch, -batch], "list of 2 columns, which should be a tuple"), (tuple, "has length 1")],
)
def test_outputs_that_break_the_rule_are_an_error(outputs_of, words):
    with pytest.raises(Mistake, match=words):
        summarized(outputs_of, 7, 3)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, lambda rows: rows[0]])
def test_a_forward_that_changes_its_batch_changes_no_later_evaluation(collate_fn, workers):
    class Halving(Task):
        def forward(self, batch):
            return {"loss": batch.mul_(0.5)}

        def illustrate(self, batch):
            return {"first": batch.mul_(0.5).sum()}

    task = Halving(nn.Linear(1, 1), Recipe(torch.optim.SGD))
    with closing(EvalBatches([torch.ones(1)], 1, workers=workers, collate_fn=collate_fn)) as batches:
        assert evaluate(task, batches) == evaluate(task, batches) == {"loss": 0.5, "first": 0.5}


def test_outputs_are_taken_as_they_are_when_forward_returns():
    reused = torch.zeros(2)
    assert summarized(reused.copy_, 6, 2).tolist() == [*range(6)]


def test_outputs_from_workers_hold_no_open_files():
    def open_files():
        return len(list(Path("/dev/fd").iterdir()))

    class Counting(Task):
        def forward(self, batch):
            return {"outputs": batch}

        def summarize(self, outputs):
            return {"sum": outputs.sum().item(), "open_files": open_files()}

    task = Counting(nn.Linear(1, 1), Recipe(torch.optim.SGD))
    before = open_files()
    with closing(EvalBatches(range(200), 1, workers=1)) as batches:
        results = evaluate(task, batches)
    assert results["sum"] == sum(range(200))
    assert results["open_files"] < before + 50


def test_named_sets_are_logged_by_name_and_their_outputs_saved(lab, seen):
    seen("named_sets", expect=2)
    assert "val/clean/loss" in seen.output
    seen("named_sets", "monitor.metric=val/odd/loss")
    metrics = status(lab["a"])["metrics"]
    assert (metrics["val/clean/n"], metrics["val/odd/n"], metrics["test/far/n"]) == (2, 8, 50.5)
    for options, expected in [
        ((), {"clean": [0, 1, 2, 3, 4], "odd": [7, 8, 9]}),
        (("--split=train",), list(range(60))),
        (("data.note=plain",), list(range(100, 131))),
    ]:
        lab.scaffold("eval", lab["a"], "--outputs", "new/outputs.pt", *options)
        assert as_lists(torch.load(lab.path / "new/outputs.pt")) == expected


def test_ema_null_scores_the_raw_weights(lab, reference):
    scores = json.loads(lab.scaffold("eval", reference("ema=0.9"), "ema=null", "--checkpoint=20", "--json").output)
    assert scores["val/loss"] == status(reference())["metrics"]["val/loss"]


def test_a_run_needs_no_validation_split(lab, seen):
    seen("no_val", "monitor.metric=val/n", expect=2)
    assert "data.val is None" in seen.output
    seen("no_val")
    assert not [name for _, name, _ in logged(lab["a"]) if name.startswith("val/")]
    assert weights(lab["a"])


def test_evaluation_has_its_own_collate_function_and_batch_size(lab, seen):
    seen("mixed_up", "batch.eval=31", task="Gathering")
    metrics = status(lab["a"])["metrics"]
    assert (metrics["train/n"], metrics["val/n"], metrics["val/gathered"]) == (0, 115, 31)


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 20])
def test_a_collective_in_forward_survives_ranks_with_fewer_micro_batches(lab, seen, size):
    seen("plain", "distributed.nproc=3", "distributed.timeout=20", f"batch.eval={size}", "steps=2", task="Gathering")
    assert (status(lab["a"])["best"]["val/count"], status(lab["a"])["best"]["val/n"]) == (31, 115)


def test_without_a_collective_no_micro_batch_is_run_twice(lab, seen):
    seen("plain", "distributed.nproc=3", "batch.eval=5", "steps=10", task="Accumulating")
    assert status(lab["a"])["metrics"]["val/seen"] == 31


def count_with_torchmetrics():
    from torchmetrics import SumMetric

    class Counting(Task):
        def forward(self, batch):
            self.total.update(batch)
            return {"loss": 0.0}

        def summarize(self, outputs):
            return {"total": self.total.compute()}

    task = Counting(nn.Linear(1, 1), Recipe(torch.optim.SGD))
    task.total = SumMetric()
    return evaluate(task, EvalBatches(range(1, 4), 3))["total"].item()


@pytest.mark.slow
def test_a_rank_that_only_joins_in_adds_nothing_to_a_torchmetric():
    pytest.importorskip("torchmetrics")
    assert on_ranks(2, count_with_torchmetrics) == [6, 6]


def test_a_picture_may_be_channels_first_and_a_wrong_one_shows_before_the_first_step(lab):
    args = "name=a", "task._target_=quirks.Pictures", "steps=1"
    assert "image 'picture' has shape (2, 3, 2, 5)" in lab.train(*args, SHAPE=(2, 3, 2, 5), expect=2).output
    assert not lab.outputs.exists()
    lab.train(*args, SHAPE=(3, 2, 10))
    picture = imageio.imread(lab["a"] / "images/val/picture/00000001.png")
    assert (picture.shape, picture[1, 2].tolist()) == ((2, 10, 3), [12, 32, 52])


@pytest.mark.parametrize("data", ["plain", "whole_stream"])
def test_overfitting_repeats_the_batch_that_a_run_would_begin_with(seen, data):
    first = seen(data, "steps=1", name="usual")[1]
    assert seen(data, "diagnose.overfit=true", "steps=3") == {1: first, 2: first, 3: first}


def test_a_forward_that_returns_no_dict_is_named():
    class Silent(Task):
        def forward(self, batch):
            return None

    with pytest.raises(Mistake, match="`forward` must return a dict"):
        evaluate(Silent(nn.Linear(1, 1), Recipe(torch.optim.SGD)), EvalBatches(range(2), 2))


def test_a_method_with_a_reserved_name_is_named():
    class Agent(Task):
        def step(self, action, reward):
            pass

    with pytest.raises(Mistake, match="`step` is taken, so rename this method"):
        check_names(Agent(nn.Linear(1, 1), Recipe(torch.optim.SGD)))


def test_pictures_are_drawn_without_a_validation_set(lab):
    lab.train("name=a", "data._target_=unlike_plain.no_validation")
    assert len(list(lab["a"].glob("images/**/*.png"))) == 4
