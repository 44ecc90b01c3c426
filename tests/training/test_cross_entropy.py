"""torch's mean cross-entropy gives the whole batch's gradient and score, however the batch is split."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.utils.data import TensorDataset

from scaffold.distributed.sharded import ShardedLayout
from scaffold.training import EvalBatches, Recipe, Task, TrainBatches, evaluate
from scaffold.training.cross_entropy import call_with_label_counts
from tests.harness import bits, on_ranks

WEIGHTS = torch.tensor([0.137, 1.71, 9.3])
LOSSES = {
    "masks": lambda logits, labels: cross_entropy(logits.flatten(0, 1), labels.flatten()),
    "weights": lambda logits, labels: nn.CrossEntropyLoss(WEIGHTS)(logits.transpose(1, 2), labels),
    "smoothing": lambda logits, labels: cross_entropy(logits.transpose(1, 2), labels, WEIGHTS, label_smoothing=0.1),
    "own index": lambda logits, labels: nll_loss(logits.log_softmax(2).mT, labels.clamp(min=0), ignore_index=0),
}


def problem():
    torch.manual_seed(0)
    inputs = torch.randn(12, 7, 4)
    labels = torch.randint(3, (12, 7))
    labels[torch.arange(7) >= torch.tensor([1, 7, 0, 0, 6, 2] * 2)[:, None]] = -100  # Some micro-batches have none.
    return nn.Sequential(nn.Linear(4, 3)), TensorDataset(inputs, labels)


class Tags(Task):
    def forward(self, batch):
        return {"loss": LOSSES[self.kind](self.model(batch[0]), batch[1])}


def score_and_gradient(kind, **options):
    model, data = problem()
    task = Tags(model, Recipe(partial(torch.optim.SGD, lr=0), **options))
    task.kind = kind
    task.step(next(TrainBatches(data, 12, 1, micro=2, sampler=range(12), whole_micros=True).after())[1])
    gradient = model[0].weight.grad
    return evaluate(task, EvalBatches(data, 2))["loss"], getattr(gradient, "full_tensor", gradient.clone)()


def whole(kind):
    model, data = problem()
    loss = LOSSES[kind](model(data.tensors[0]), data.tensors[1])
    loss.backward()
    return loss.item(), model[0].weight.grad


@pytest.mark.parametrize("kind", LOSSES)
def test_accumulation_gives_the_whole_batchs_loss_and_gradient(kind):
    torch.testing.assert_close(score_and_gradient(kind), whole(kind), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"parallel": ShardedLayout()}])
def test_so_do_several_ranks(options):
    for found in on_ranks(2, partial(score_and_gradient, "weights", **options)):
        torch.testing.assert_close(found, whole("weights"), rtol=1e-5, atol=1e-6)


def test_class_weights_give_the_same_bits_on_any_number_of_ranks_under_exact():
    alone = score_and_gradient("weights", exact=True)[1]
    for ranks in (2, 3):
        assert bits(on_ranks(ranks, partial(score_and_gradient, "weights", exact=True))[0][1]) == bits(alone)


@pytest.mark.parametrize("change", [lambda loss: loss.add_(1), lambda loss: loss * 2])
def test_a_loss_that_is_more_than_the_cross_entropy_is_left_as_it_is(change):
    def forward(labels):
        return {"loss": change(cross_entropy(torch.zeros(2, 3), labels))}

    assert isinstance(call_with_label_counts(forward, torch.tensor([0, -100]))["loss"], torch.Tensor)
