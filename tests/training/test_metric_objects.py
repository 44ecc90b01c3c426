"""torchmetrics score each evaluation's samples once, wherever they are held, and keep the training steps' state."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from scaffold.base.findings import Refusal
from scaffold.training import EvalBatches, Recipe, TrainBatches, evaluate
from tests.harness import on_ranks
from tests.training.test_learner import SGD, Classify, problem

pytestmark = pytest.mark.slow
pytest.importorskip("torchmetrics")


def scores_of_three_evaluations():
    from torchmetrics import CatMetric, MetricCollection, SumMetric
    from torchmetrics.classification import MulticlassPrecision, MulticlassRecall

    class Counting(Classify):
        def __init__(self, model, recipe):
            model[0].in_model = SumMetric()
            super().__init__(model, recipe)
            self.boxed = SimpleNamespace(shared=CatMetric(), of_steps=SumMetric(), of_outputs=SumMetric())
            self.grouped = nn.ModuleDict({"a": MetricCollection([MulticlassPrecision(3), MulticlassRecall(3)])})

        def forward(self, batch, split):
            self.boxed.shared.update(batch[1])
            if split == "train":
                self.boxed.of_steps.update(len(batch[1]))
            else:
                self.model[0].in_model.update(len(batch[1]))
                self.grouped["a"].update(batch[1] * 0, batch[1])
            return super().forward(batch) | {"outputs": batch[1]}

        def summarize(self, outputs):
            made_here = SumMetric()
            for metric in (self.boxed.of_outputs, made_here):
                metric.update(len(outputs))
            counts = [self.model[0].in_model, self.boxed.of_outputs, made_here, self.boxed.of_steps]
            return {"counts": [metric.compute().item() for metric in counts], **self.grouped["a"].compute()}

    model, data = problem()
    task, scores = Counting(model, Recipe(SGD)), []
    for _, batch in TrainBatches(data, 8, 3).after():
        task.step(batch)
        of_steps = len(task.boxed.shared.compute())
        results = evaluate(task, EvalBatches(data, 5))
        after = task.model[0].in_model.compute().item(), len(task.boxed.shared.compute())
        scores.append((of_steps, *results["counts"], *after, results["MulticlassRecall"].item()))
    return scores


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_metric_counts_its_own_samples_once(ranks):
    expected = [(seen, 24, 24, 24, seen, 24, 24, torch.tensor(1 / 3).item()) for seen in (8, 16, 24)]
    assert on_ranks(ranks, scores_of_three_evaluations) == [expected] * ranks


def scores_of_wrapped_and_tracked_metrics():
    from torchmetrics import ClasswiseWrapper, MetricCollection, MetricTracker, SumMetric
    from torchmetrics.classification import MulticlassF1Score, MulticlassRecall

    class Scoring(Classify):
        def __init__(self, model, recipe):
            super().__init__(model, recipe)
            kinds = {"r": MulticlassRecall, "f": MulticlassF1Score}
            self.by_class = MetricCollection({k: ClasswiseWrapper(kinds[k](3, average=None), prefix=k) for k in kinds})
            self.of_outputs, self.of_passes = (MetricTracker(SumMetric(), maximize=True) for _ in range(2))
            self.of_passes.increment()

        def forward(self, batch):
            self.by_class.update(batch[0][:, :3], batch[1])
            self.of_passes.update(len(batch[1]))
            return super().forward(batch) | {"outputs": batch[1]}

        def summarize(self, outputs):
            self.of_outputs.increment()
            self.of_outputs.update(len(outputs))
            counts = [*self.of_outputs.compute_all().tolist(), self.of_passes.compute().item()]
            self.of_passes.increment()
            return {"counts": counts, **self.by_class.compute()}

    model, data = problem()
    task = Scoring(model, Recipe(SGD))
    results = [evaluate(task, EvalBatches(data, 5)) for _ in range(3)][-1]
    return results["counts"], [results[f"r{label}"].item() for label in range(3)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_metrics_that_share_their_state_or_are_tracked_count_each_sample_once(ranks):
    inputs, labels, *_ = problem()[1].tensors
    recalls = [(inputs[labels == label, :3].argmax(1) == label).float().mean().item() for label in range(3)]
    assert on_ranks(ranks, scores_of_wrapped_and_tracked_metrics) == [([24] * 4, pytest.approx(recalls))] * ranks


def retrieval_score(size):
    from torchmetrics.retrieval import RetrievalMAP

    class Retrieving(Classify):
        def forward(self, batch):
            self.found.update(batch[0][:, 0].sigmoid(), batch[0][:, 1] > 0, batch[1])
            return super().forward(batch)

        def summarize(self, outputs):
            return {"map": self.found.compute()}

    model, data = problem()
    task = Retrieving(model, Recipe(SGD))
    task.found = RetrievalMAP()
    inputs, labels, *_ = data.tensors
    plain = RetrievalMAP(sync_on_compute=False)(inputs[:, 0].sigmoid(), inputs[:, 1] > 0, labels)
    return evaluate(task, EvalBatches(data, size))["map"].item(), plain.item()


@pytest.mark.parametrize("size", [5, 24])
def test_a_metric_of_lists_takes_unequal_numbers_of_batches(size):
    for found, plain in on_ranks(2, retrieval_score, size):
        assert found == pytest.approx(plain)


@pytest.mark.parametrize("steps_update_it", [False, True])
def test_summarize_may_add_to_what_a_metric_held_from_the_start_but_not_to_training_samples(steps_update_it):
    from torchmetrics import SumMetric

    class Adds(Classify):
        def __init__(self, model, recipe):
            super().__init__(model, recipe)
            self.seen = SumMetric()
            self.seen.update(1000)  # as the real features of FID

        def train_step(self, batch):
            if steps_update_it:
                self.seen.update(batch.size)
            return super().train_step(batch)

        def summarize(self, outputs):
            self.seen.update(24)
            return {"seen": self.seen.compute()}

    model, data = problem()
    task = Adds(model, Recipe(SGD))
    with pytest.raises(Refusal, match="holds the training steps' samples") if steps_update_it else nullcontext():
        for _, batch in TrainBatches(data, 8, 3).after():
            task.step(batch)
            assert evaluate(task, EvalBatches(data, 8))["seen"] == 1024
