"""A seeded property test: whatever the optimizer, schedule, micro-batch size and holder, a task equals a plain loop."""

import copy
import dataclasses
import math
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

from scaffold.training import EvalBatches, Learner, Recipe, Task, TrainBatches, evaluate, schedules
from scaffold.training.parts import Parts

STEPS = 5
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.01),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1),
}
STEP_LR = partial(lr_scheduler.StepLR, step_size=2, gamma=0.5)
# Each schedule as a recipe takes it, and as a plain loop would build it.
SCHEDULES = {
    "constant": (schedules.constant, partial(lr_scheduler.LambdaLR, lr_lambda=lambda done: 1)),
    "warmup": (
        partial(schedules.constant, warmup=3),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda done: min((done + 1) / 3, 1)),
    ),
    "cosine": (schedules.cosine, partial(lr_scheduler.CosineAnnealingLR, T_max=STEPS)),
    "scheduler": (STEP_LR, STEP_LR),
}


class Slotted:
    __slots__ = ("learner",)

    def __init__(self, learner):
        self.learner = learner


@dataclasses.dataclass
class Record:
    learner: Learner


# How to put a learner into a holder, and how to get it out again.
HOLDERS = {
    "attribute": (lambda learner: learner, lambda held: held),
    "dict": (lambda learner: {"a": [learner]}, lambda held: held["a"][0]),
    "namespace": (lambda learner: SimpleNamespace(learner=learner), lambda held: held.learner),
    "slots": (Slotted, lambda held: held.learner),
    "dataclass": (Record, lambda held: held.learner),
    "deque": (lambda learner: deque([Record(learner)]), lambda held: held[0].learner),
    "closure": (lambda learner: lambda: learner, lambda held: held()),
    "partial": (lambda learner: partial(Record, learner), lambda held: held().learner),
}


class Halves(nn.Module):
    """It shows the mode as dropout would, but without random numbers, which a plain loop would draw differently."""

    def forward(self, x):
        return x / 2 if self.training else x


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), Halves(), nn.Linear(6, 3)).double()


class WithCritic(Task):
    def __init__(self, model, recipe, critic, holder):
        super().__init__(model, recipe)
        self.holder = holder
        self.held = HOLDERS[holder][0](Learner(critic, recipe, name="critic"))

    def critic(self):
        return HOLDERS[self.holder][1](self.held)

    def critic_loss(self, batch):
        return {"loss": cross_entropy(self.critic().module(batch[0]), batch[1], reduction="none")}

    def forward(self, batch):
        logits = self.model(batch[0]) + self.critic().module(batch[0]).detach()
        return {"loss": cross_entropy(logits, batch[1], reduction="none")}

    def train_step(self, batch):
        if batch.step != 2:  # The critic's schedule must advance in a step without an update too.
            self.critic().update(self.critic_loss, batch)
        return super().train_step(batch)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@given(
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    schedule=st.sampled_from(list(SCHEDULES)),
    holder=st.sampled_from(list(HOLDERS)),
    micro=st.integers(1, 8),
    clip_norm=st.sampled_from([None, 0.3]),
)
def test_a_task_trains_and_evaluates_as_a_plain_loop_does(optimizer, schedule, holder, micro, clip_norm):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(20, 4).double(), torch.randint(0, 3, (20,)))
    model, critic = net(), net()
    ours, plain_schedule = SCHEDULES[schedule]
    recipe = Recipe(OPTIMIZERS[optimizer], ours, STEPS, clip_norm=clip_norm)
    task = WithCritic(copy.deepcopy(model), recipe, copy.deepcopy(critic), holder)
    for step, batch in TrainBatches(data, 8, STEPS, micro=micro).after():
        task.step(batch)
        if step == 3:
            evaluate(task, EvalBatches(data, 7))

    optimizers = {module: OPTIMIZERS[optimizer](module.parameters()) for module in (model, critic)}
    schedulers = [plain_schedule(each) for each in optimizers.values()]

    def update(module, loss):
        module.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), clip_norm or math.inf)
        optimizers[module].step()

    for step, batch in TrainBatches(data, 8, STEPS).after():
        inputs, labels = batch.micros[0].data
        if step != 2:
            update(critic, cross_entropy(critic(inputs), labels))
        update(model, cross_entropy(model(inputs) + critic(inputs).detach(), labels))
        for scheduler in schedulers:
            scheduler.step()

    torch.testing.assert_close(task.model.state_dict(), model.state_dict())
    torch.testing.assert_close(task.critic().module.state_dict(), critic.state_dict())
    inputs, labels = data.tensors
    expected = cross_entropy(model.eval()(inputs) + critic.eval()(inputs), labels).item()
    assert evaluate(task, EvalBatches(data, 7))["loss"] == pytest.approx(expected, rel=1e-6)
    assert task.critic().module.training


def test_the_inventory_names_what_helper_objects_hold_and_leaves_datasets_alone():
    task = WithCritic(net(), Recipe(OPTIMIZERS["sgd"]), net(), "namespace")
    task.teachers = [SimpleNamespace(net=net()) for _ in range(150)]
    task.dataset = TensorDataset(torch.zeros(1))
    task.dataset.transform = nn.Dropout()
    parts = Parts.of(task)
    assert list(parts.learners) == ["learner", "held.learner"]
    assert set(parts.modules) == {"model", "held.learner.module", *(f"teachers.{n}.net" for n in range(150))}
    assert list(parts.by_name) == ["model", "learner"]


def test_the_library_keeps_nothing_among_the_tasks_attributes():
    task = WithCritic(net(), Recipe(OPTIMIZERS["sgd"], freeze_until=0), net(), "dict")
    names = set(vars(task))
    data = TensorDataset(torch.zeros(8, 4).double(), torch.zeros(8).long())
    task.step(next(TrainBatches(data, 8, 1).after())[1])
    evaluate(task, EvalBatches(data, 8))
    assert set(vars(task)) == names
