"""Each check finds its fault, and finds nothing in correct code that looks like it."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from scaffold.checks.datasets import SameDataCheck, StaleWorkersCheck
from scaffold.checks.overlap import ShardOverlapCheck
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, Subset, TensorDataset

from scaffold.base.findings import Finding
from scaffold.building.data import Data
from scaffold.checks.base import Check, Checks
from scaffold.checks.loss_reduction import LossReductionCheck
from scaffold.checks.weights import WeightsCheck
from scaffold.distributed import rank, world_size
from scaffold.errors import Mistake
from scaffold.training import EvalBatches, Recipe, Task, TrainBatches
from tests.harness import bits, on_ranks

RECIPE = Recipe(partial(torch.optim.SGD, lr=0.1))


def points(count=24):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, torch.arange(count) % 3)


def data_of(dataset, validates=False, **options):
    val = EvalBatches(dataset, 5, collate_fn=options.get("collate_fn")) if validates else None
    return Data(TrainBatches(dataset, 12, 3, **options), val, None)


class Loss(Task):
    def __init__(self, loss=lambda model, batch: cross_entropy(model(batch[0]), batch[1])):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(8, 3)), RECIPE)
        self.loss = loss

    def forward(self, batch):
        return {"loss": self.loss(self.model, batch)}


def findings_of(check, task, data, after_step=lambda step: None):
    """Trains for three steps, calls the check as a run would, and returns the messages by name."""
    found = [*check.at_start()]
    list(data.train.source.replay(0))
    found += check.before_first_batch(0)
    for step, batch in data.train.after(0):
        if step == 1:
            found += check.before_first_step(batch)
        task.step(batch)
        after_step(step)
        if step == 1:
            found += check.after_first_step(batch)
    found += check.before_save(3)
    data.close()
    return {finding.name: finding.message for finding in found}


def test_a_finding_is_logged_once_or_stops_the_run(caplog):
    class Always(Check):
        def before_save(self, step):
            yield Finding("mild", f"odd at step {step}")
            if step == 3:
                yield Finding("grave", "wrong", stops_run=True)

    checks = Checks([Always()])
    checks.run("before_save", 1)
    checks.run("before_save", 2)
    with pytest.raises(Mistake, match="wrong"):
        checks.run("before_save", 3)
    assert caplog.messages == ["odd at step 1"]


LOSSES = {
    "plain": lambda logits, labels: cross_entropy(logits, labels),
    "noisy": lambda logits, labels: cross_entropy(logits + torch.randn_like(logits), labels),
    "weighted": lambda logits, labels: cross_entropy(logits, labels, torch.tensor([1.0, 3, 9])),
    "summed": lambda logits, labels: cross_entropy(logits, labels, reduction="sum"),
    "contrastive": lambda logits, labels: cross_entropy(logits @ logits.T, torch.arange(len(labels))),
}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("plain", {"micro": 5}, []),
        ("noisy", {"micro": 5}, []),
        ("contrastive", {"validates": True}, []),
        ("contrastive", {"micro": 6}, ["loss_not_a_mean"]),
        ("summed", {"micro": 6}, ["loss_not_a_mean"]),
        ("weighted", {}, []),
        ("weighted", {"validates": True}, ["loss_weighting"]),
        ("weighted", {"micro": 1, "validates": True}, ["loss_weighting"]),
    ],
)
def test_a_loss_that_depends_on_how_the_batch_is_split_is_found_without_changing_the_run(kind, options, expected):
    def loss(model, batch):
        return LOSSES[kind](model(batch[0]), batch[1])

    checked, unchecked = Loss(loss), Loss(loss)
    data = data_of(points(), **options)
    assert list(findings_of(LossReductionCheck(checked, data), checked, data)) == expected
    findings_of(Check(), unchecked, data_of(points(), **options))
    assert bits(checked.state_dict()) == bits(unchecked.state_dict())


@pytest.mark.parametrize(("mean_of", "expected"), [("tokens", ["loss_weighting"]), ("samples", [])])
def test_the_loss_of_a_packed_batch_is_checked_too(mean_of, expected):
    def loss(model, batch):
        tokens, lengths = batch
        losses = model(tokens).square().mean(1)
        by_sample = torch.stack([part.mean() for part in losses.split(lengths.tolist())])
        return (losses if mean_of == "tokens" else by_sample).mean()

    task = Loss(loss)
    sequences = [torch.randn(1 + number**2 % 7, 8) for number in range(30)]
    data = data_of(sequences, micro=6, collate_fn=lambda rows: (torch.cat(rows), torch.tensor([*map(len, rows)])))
    assert list(findings_of(LossReductionCheck(task, data), task, data)) == expected


def test_a_parameter_that_a_step_adds_is_found():
    task = Loss()

    def grow(step):
        if step == 2:
            task.model.append(nn.Linear(3, 3))

    found = findings_of(WeightsCheck(task), task, data_of(points()), grow)
    assert found["added_parameters"].startswith("Nothing trains 1.weight, 1.bias, which a step has added")


class Holder:
    def __init__(self, net):
        self.net = net


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize(("hold", "name"), [(lambda net: net, "other"), (Holder, "other.net")])
def test_a_module_beside_the_model_is_found_untrained_only_if_it_gets_gradients(is_used, hold, name):
    def loss(model, batch):
        other = getattr(task.other, "net", task.other)
        return (model(batch[0]) + (other(batch[0]) if is_used else 0)).square()

    task = Loss(loss)
    task.other = hold(nn.Linear(8, 3))
    found = findings_of(WeightsCheck(task), task, data_of(points()))
    assert [f"Nothing trains the task's {name}:" in text for text in found.values()] == [True] * is_used


@pytest.mark.parametrize(("shared", "workers", "is_found"), [(False, 1, True), (False, 0, False), (True, 1, False)])
def test_a_change_of_the_dataset_that_the_workers_miss_is_found(shared, workers, is_found):
    dataset = points()
    if shared:
        dataset.tensors[0].share_memory_()
    data = data_of(dataset, workers=workers)
    found = findings_of(StaleWorkersCheck(data.train), Loss(), data, lambda _: dataset.tensors[0].mul_(0.9))
    assert [text.split(" has changed")[0] for text in found.values()] == ["data.train.tensors.0"] * is_found


class Files(IterableDataset):
    def __init__(self, order, files, length):
        self.order, self.files, self.length = order, files, length

    def __iter__(self):
        files = list(range(self.files))
        if self.order == "global":
            np.random.shuffle(files)
        elif self.order == "seeded":
            random.Random(0).shuffle(files)
        own = files[rank() :: world_size()]
        if self.order == "own share":
            random.shuffle(own)
        for file in own:
            for row in range(self.length):
                yield torch.tensor([file / 99, row / 99] * 4), row % 3


def findings_on_two_ranks():
    found = {}
    for order, *sizes in [("global", 20, 3), ("global", 200, 5000), ("seeded", 20, 30), ("own share", 20, 30)]:
        data = data_of(Files(order, *sizes), sharded=True)
        found[order, sizes[0]] = list(findings_of(ShardOverlapCheck(data), Loss(), data))

    for name, seed in (("split by rank", rank()), ("seeded split", 0)):
        dataset = Subset(points(60), random.Random(seed).sample(range(60), 48))
        dataset.cache_folder = f"cache/rank{rank()}"  # It differs harmlessly.
        data = data_of(dataset)
        found[name] = list(findings_of(SameDataCheck(data), Loss(), data))

    for name, shift in (("edit by rank", rank()), ("same edit", 1)):
        task = Loss()
        edit = partial(lambda bias, shift, _: bias.data.add_(shift), task.model[0].bias, shift)
        found[name] = list(findings_of(WeightsCheck(task), task, data_of(points()), edit))
    return found


def test_data_shards_and_weights_that_differ_between_ranks_are_found():
    expected = {
        ("global", 20): ["shards_overlap"],
        ("global", 200): ["shards_overlap"],
        ("seeded", 20): [],
        ("own share", 20): [],
        "split by rank": ["data_differs_between_ranks"],
        "seeded split": [],
        "edit by rank": ["replicas_differ"],
        "same edit": [],
    }
    assert on_ranks(2, findings_on_two_ranks) == [expected] * 2
