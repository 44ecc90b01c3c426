"""Each check finds its fault, and finds nothing in correct code that looks like it."""

import os
import random
import re
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, Subset, TensorDataset

from scaffold.base.findings import FINDINGS, Finding, Refusal, allowed_so_far, allowing
from scaffold.building.data import Data
from scaffold.building.splits import changed_splits, describe_splits
from scaffold.checks.base import Check, Checks
from scaffold.checks.loss_reduction import LossReductionCheck
from scaffold.checks.own_optimizer import OwnOptimizerCheck
from scaffold.checks.splits import SameSplitsCheck
from scaffold.checks.streams import StreamCheck
from scaffold.checks.weights import WeightsCheck
from scaffold.distributed import rank, world_size
from scaffold.runs.dataset_state import WorkerCopies
from scaffold.training import EvalBatches, Recipe, Task, TrainBatches
from tests.harness import ROOT, bits, on_ranks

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
        found += check.before_step(batch)
        values = task.step(batch)
        after_step(step)
        found += check.after_step(batch, values)
        if step == 1:
            found += check.after_first_step(batch)
    found += check.before_save(3)
    data.close()
    return {finding.name: finding.message for finding in found}


def test_a_finding_stops_the_run_unless_it_is_allowed_and_is_then_logged_once(caplog):
    class Always(Check):
        def before_save(self, step):
            yield Finding("untrained", f"Odd at step {step}.")
            if step == 3:
                yield Finding("replicas_differ", "Wrong.")

    checks = Checks([Always()])
    with allowing(["untrained"]):
        checks.run("before_save", 1)
        checks.run("before_save", 2)
        with pytest.raises(Refusal, match=r"Wrong\. If you mean it, add 'allow=\[untrained,replicas_differ\]'"):
            checks.run("before_save", 3)
        assert allowed_so_far() == ["untrained"]
    assert caplog.messages == ["Allowed as untrained: Odd at step 1."]
    with pytest.raises(Refusal, match="Odd"):
        checks.run("before_save", 1)


def test_the_findings_in_the_source_are_those_that_allow_accepts():
    source = "".join(path.read_text() for path in ROOT.glob("scaffold/**/*.py"))
    assert set(re.findall(r'Finding\(\s*"(\w+)"', source)) == FINDINGS.keys()


LOSSES = {
    "plain": lambda logits, labels: cross_entropy(logits, labels),
    "noisy": lambda logits, labels: cross_entropy(logits + torch.randn_like(logits), labels),
    "weighted": lambda logits, labels: cross_entropy(logits, labels, torch.tensor([1.0, 3, 9])),
    "summed": lambda logits, labels: cross_entropy(logits, labels, reduction="sum"),
    "noisy sum": lambda logits, labels: cross_entropy(logits + 0.1 * torch.randn_like(logits), labels, reduction="sum"),
    "mostly noise": lambda logits, labels: (logits - 5 * torch.randn_like(logits)).square().mean(),
    "scaled weighted": lambda logits, labels: 2 * cross_entropy(logits, labels, torch.tensor([1.0, 3, 9])),
    "noisy scaled weighted": lambda logits, labels: LOSSES["scaled weighted"](
        logits + 1e-4 * torch.randn(1, 3), labels
    ),
    "contrastive": lambda logits, labels: cross_entropy(logits @ logits.T, torch.arange(len(labels))),
}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("plain", {"micro": 5}, []),
        ("noisy", {"micro": 5}, []),
        ("contrastive", {"validates": True}, []),
        ("mostly noise", {"micro": 5}, []),
        ("contrastive", {"micro": 6}, ["loss_depends_on_split"]),
        ("summed", {}, []),
        ("summed", {"micro": 6}, ["loss_depends_on_split"]),
        ("summed", {"validates": True}, ["loss_depends_on_split"]),
        ("noisy sum", {"validates": True}, ["loss_depends_on_split"]),
        ("weighted", {"micro": 5}, []),
        ("scaled weighted", {"validates": True}, []),
        ("scaled weighted", {"micro": 5}, ["loss_depends_on_split"]),
        ("noisy scaled weighted", {"micro": 5}, ["loss_depends_on_split"]),
        ("scaled weighted", {"micro": 1, "validates": True}, ["loss_depends_on_split"]),
        ("scaled weighted", {"micro": 1}, ["loss_depends_on_split"]),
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


@pytest.mark.parametrize(("mean_of", "expected"), [("tokens", ["loss_depends_on_split"]), ("samples", [])])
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


def test_a_parameter_that_a_step_adds_is_warned_of_since_a_plain_loop_would_not_train_it_either(caplog):
    task = Loss()

    def grow(step):
        if step == 2:
            task.model.append(nn.Linear(3, 3))

    assert findings_of(WeightsCheck(task), task, data_of(points()), grow) == {}
    assert caplog.messages[0].startswith("Nothing trains 1.weight, 1.bias, which a step has added")


class Holder:
    def __init__(self, net):
        self.net = net


@pytest.mark.parametrize(("is_used", "mode"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize(("hold", "name"), [(lambda net: net, "other"), (Holder, "other.net")])
def test_a_module_beside_the_model_is_found_untrained_only_if_it_gets_gradients_in_training_mode(
    is_used, mode, hold, name
):
    def loss(model, batch):
        other = getattr(task.other, "net", task.other)
        return (model(batch[0]) + (other(batch[0]) if is_used else 0)).square()

    task = Loss(loss)
    task.other = hold(nn.Linear(8, 3).train(mode))
    found = findings_of(WeightsCheck(task), task, data_of(points()))
    assert [f"Nothing trains the task's {name}." in text for text in found.values()] == [True] * (is_used and mode)


@pytest.mark.parametrize(("shared", "workers", "is_found"), [(False, 1, True), (False, 0, False), (True, 1, False)])
def test_a_change_of_the_dataset_that_the_workers_miss_is_found(shared, workers, is_found):
    dataset = points()
    if shared:
        dataset.tensors[0].share_memory_()
    data = data_of(dataset, workers=workers)
    found = findings_of(WorkerCopies(data), Loss(), data, lambda _: dataset.tensors[0].mul_(0.9))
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
        found[order, sizes[0]] = list(findings_of(StreamCheck(data), Loss(), data))

    for name, stream in (("not sharded", Stream("fixed")), ("sharded after all", Files("seeded", 20, 30))):
        data = data_of(stream, sharded=False)
        found[name] = list(findings_of(StreamCheck(data), Loss(), data))

    for name, seed in (("split by rank", rank()), ("seeded split", 0)):
        dataset = Subset(points(60), random.Random(seed).sample(range(60), 48))
        dataset.cache_folder = f"cache/rank{rank()}"  # It differs harmlessly.
        data = data_of(dataset)
        found[name] = list(findings_of(SameSplitsCheck(describe_splits(data), data), Loss(), data))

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
        "not sharded": [],
        "sharded after all": ["data_differs_between_ranks"],
        "split by rank": ["data_differs_between_ranks"],
        "seeded split": [],
        "edit by rank": ["replicas_differ"],
        "same edit": [],
    }
    assert on_ranks(2, findings_on_two_ranks) == [expected] * 2


class Stream(IterableDataset):
    def __init__(self, kind):
        self.kind, self.passes = kind, 0

    def __iter__(self):
        self.passes += 1
        seeds = {"clock": time.time_ns() + os.getpid(), "counts passes": self.passes}
        order = random.Random(seeds.get(self.kind, 0)).sample(range(99), 99)
        for number in order:
            yield torch.full((8,), number / 99), number % 3, time.time()


@pytest.mark.parametrize("kind", ["clock", "counts passes", "fixed"])
def test_a_stream_is_found_only_if_its_samples_differ_between_two_launches(kind):
    data = data_of(Stream(kind))
    assert list(findings_of(StreamCheck(data), Loss(), data)) == ["data_not_repeatable"] * (kind == "clock")


def test_a_stream_that_holds_an_open_file_is_not_read_elsewhere(tmp_path):
    (tmp_path / "numbers").write_text("".join(f"{number}\n" for number in range(5000)))

    class Lines(IterableDataset):
        def __iter__(self):
            return ((torch.full((8,), float(line)), 0) for line in self.file)

    stream, seen = Lines(), []
    with (tmp_path / "numbers").open() as stream.file:
        task = Loss(lambda model, batch: seen.append(int(batch[0][0, 0])) or model(batch[0]).mean(1))
        data = data_of(stream)
        assert (findings_of(StreamCheck(data), task, data), seen) == ({}, [0, 12, 24])


class Samples:
    def __init__(self, make, length=50):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def image(index):
    return np.random.default_rng(index).integers(0, 255, (32, 32, 3)).astype(np.uint8)


def decoded_elsewhere(index):
    pixels = image(index)
    pixels[::5, ::7] += 1
    return pixels


@pytest.mark.parametrize(
    ("before", "after", "is_found"),
    [
        (image, lambda index: image(index + 1), True),
        (image, lambda index: image(index)[::-1], True),
        (lambda index: (image(0), index), lambda index: (image(0), index + 1), True),
        (lambda index: f"text {index}", lambda index: f"text {-index}", True),
        (lambda index: {"ids": [index, 7, 9]}, lambda index: {"ids": [7, index, 9]}, True),
        (image, decoded_elsewhere, False),
        (lambda index: torch.tensor([index + 0.1]), lambda index: torch.tensor([index + 0.1]) * (1 + 1e-6), False),
        (lambda index: f"/job/1/{index}.png", lambda index: f"/job/2/{index}.png", False),
        (lambda index: (index, time.time_ns()), lambda index: (index, time.time_ns()), False),
        (lambda index: {}[index], lambda index: {}[index], False),
    ],
)
def test_other_samples_are_told_from_the_same_samples_on_another_machine(before, after, is_found):
    stored, data = describe_splits(data_of(Samples(before))), data_of(Samples(after))
    assert changed_splits(stored, describe_splits(data), data) == ["data.train"] * is_found


class StepsItself(Loss):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.probe = kind, nn.Linear(8, 3)
        self.own = torch.optim.SGD((self.probe if kind == "probe" else self.model).parameters(), 0.1)
        if kind == "handed over":
            self.learner.optimizer = self.own

    def train_step(self, batch):
        if batch.step == 1 and self.kind in ("late", "probe"):
            return {}
        (self.probe if self.kind == "probe" else self.model)(batch.micros[0].data[0]).sum().backward()
        self.own.step()
        return super().train_step(batch) if self.kind == "inner loop" else {}


@pytest.mark.parametrize("kind", ["instead", "late", "inner loop", "handed over", "probe"])
def test_an_optimizer_of_the_users_is_found_only_if_it_takes_the_place_of_the_configs(kind):
    task = StepsItself(kind)
    found = findings_of(OwnOptimizerCheck(task), task, data_of(points()))
    assert list(found) == ["own_optimizer"] * (kind in ("instead", "late"))


def test_a_mean_over_masked_values_is_found_even_if_the_first_batch_has_no_mask():
    def loss(model, batch):
        is_counted = batch[1][:, None] >= torch.arange(3)
        return model(batch[0]).square()[is_counted].mean()

    inputs, labels = points(48).tensors
    labels[:24] = 2
    task = Loss(loss)
    data = Data(TrainBatches(TensorDataset(inputs, labels), 12, 4, micro=6, sampler=range(48)), None, None)
    assert list(findings_of(LossReductionCheck(task, data), task, data)) == ["loss_depends_on_split"]
