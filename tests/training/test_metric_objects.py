"""torchmetrics score each evaluation's samples once, wherever they are held, and keep the training steps' state."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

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
