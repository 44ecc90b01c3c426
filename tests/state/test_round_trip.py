"""An object's `state_dict` is its whole state: a load that does not bring it back stops the run, and no other does."""

import copy
import itertools
import logging
import time
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

from scaffold.errors import Mistake
from scaffold.training import Task
from tests.state.launches import Thing, launch, load, resumed, sets, stored

# In a list, an object is one of the task's parts. In any other holder, it is saved among the changes.
in_each_place = pytest.mark.parametrize("wrap", [list, deque])


@pytest.fixture(autouse=True)
def no_other_warnings(caplog):
    caplog.set_level(logging.WARNING)
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("scaffold")] == []


def holding(wrap, make):
    return sets(held=lambda: wrap([make()]))


class Log:
    """Its state dict leaves out the count."""

    def __init__(self):
        self.rows, self.count = [], 0

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = list(state["rows"])


class RefillsLog(Log):
    def load_state_dict(self, state):
        self.rows.clear()
        self.rows += state["rows"]


class AppendsToLog(Log):
    def load_state_dict(self, state):
        self.rows += state["rows"]


class ResetsCount(Log):
    def load_state_dict(self, state):
        self.rows, self.count = state["rows"], 0


def write_rows(task, count=2):
    log = task.held[0]
    log.rows += [np.full(1, number) for number in range(count)]
    log.count = count
    task.same_rows = log.rows


@in_each_place
@pytest.mark.parametrize(("kind", "count"), [(Log, 2), (Log, 2000), (RefillsLog, 2)])
def test_what_a_state_dict_leaves_out_and_what_it_shares_come_back(wrap, kind, count):
    task = resumed(holding(wrap, kind), lambda task: write_rows(task, count))
    [log] = task.held
    assert (np.concatenate(log.rows).tolist(), log.count) == (list(range(count)), count)
    assert task.same_rows is log.rows


@in_each_place
@pytest.mark.parametrize("follow_config", [False, True])
def test_a_load_that_adds_to_the_current_state_stops_and_names_the_entry(wrap, follow_config):
    task, state = launch(holding(wrap, AppendsToLog))
    write_rows(task)
    with pytest.raises(Mistake, match=r"task\.held\.0\.state_dict\(\)\['rows'\] differs .* AppendsToLog\.load_state"):
        load(launch(holding(wrap, AppendsToLog))[1], stored(state), follow_config=follow_config)


@in_each_place
def test_a_load_that_overwrites_what_its_state_dict_leaves_out_is_named_unless_that_is_unsaved(wrap, caplog):
    task, state = launch(holding(wrap, ResetsCount))
    write_rows(task)
    data = stored(state)
    assert load(launch(holding(wrap, ResetsCount))[1], data) == ["task.held.0.count"]
    assert "`load_state_dict` overwrites it" in caplog.text
    caplog.clear()
    assert load(launch(holding(wrap, ResetsCount), unsaved="held.0.count")[1], data) == []


class Tickets:
    """Its counter is written in C, so only `load_state_dict` can restore it."""

    def __init__(self, loads=True, office="a"):
        self.numbers, self.loads, self.office = itertools.count(), loads, office

    def state_dict(self):
        return {"next": next(copy.copy(self.numbers)), "office": self.office, "saved_at": time.time_ns()}

    def load_state_dict(self, state):
        if self.loads:
            self.numbers = itertools.count(state["next"])


@in_each_place
def test_hidden_state_is_left_to_load_state_dict_and_stops_the_run_if_that_forgets_it(wrap):
    task, state = launch(holding(wrap, Tickets))
    next(task.held[0].numbers)
    data = stored(state)
    for office, follow_config in [("a", False), ("b", True)]:
        later, state = launch(holding(wrap, lambda office=office: Tickets(office=office)))
        assert load(state, data, follow_config=follow_config) == []
        assert next(later.held[0].numbers) == 1
    with pytest.raises(Mistake, match=r"state_dict\(\)\['next'\] differs"):
        load(launch(holding(wrap, lambda: Tickets(loads=False)))[1], data)


class Converts:
    """Loads each value in another but equal form, and ignores its setting."""

    def __init__(self, capacity=5):
        self.capacity, self.window, self.counts = capacity, deque(maxlen=5), Counter()
        self.best, self.table, self.seen = torch.zeros(()), np.zeros(99), set()

    def state_dict(self):
        return vars(self) | {"seen": list(self.seen)}

    def load_state_dict(self, state):
        self.window, self.counts = list(state["window"]), dict(reversed(state["counts"].items()))
        self.best, self.table, self.seen = float(state["best"]), torch.as_tensor(state["table"]), set(state["seen"])


@in_each_place
def test_state_in_another_but_equal_form_and_an_ignored_setting_are_accepted(wrap):
    task, state = launch(holding(wrap, Converts))
    [part] = task.held
    part.window += [1, 2.5]
    part.counts.update("aab")
    part.best, part.table[3], part.seen = torch.tensor(float("nan")), 7, {"x", "y", 8, 16}
    later, later_state = launch(holding(wrap, lambda: Converts(capacity=9)))
    assert load(later_state, stored(state)) == []
    [part] = later.held
    assert (list(part.window), part.counts, part.table[3]) == ([1, 2.5], {"a": 2, "b": 1}, 7)
    assert (part.seen, part.capacity) == ({"x", "y", 8, 16}, 9)


class Agent:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(2, 9), nn.BatchNorm1d(9))
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 2])
        self.scaler = torch.amp.GradScaler("cpu")

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])

    def learn(self):
        self.optimizer.zero_grad()
        self.scaler.scale(self.net(torch.eye(2)).exp().sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()


@in_each_place
def test_a_state_dict_made_of_torchs_own_continues_as_if_it_had_never_stopped(wrap):
    [agent] = resumed(holding(wrap, Agent), lambda task: task.held[0].learn()).held
    [straight] = launch(holding(wrap, Agent))[0].held
    for each in (straight, straight, agent):
        each.learn()
    torch.testing.assert_close(agent.net.state_dict(), straight.net.state_dict(), rtol=0, atol=0)


class SavesHistory(Task):
    def state_dict(self):
        return super().state_dict() | {"history": self.history}

    def load_state_dict(self, state):
        history = state.pop("history")
        super().load_state_dict(state)
        self.history = self.history + history if self.appends else history


def test_the_rule_also_holds_for_a_task_that_overrides_its_loading():
    construct = sets(history=list, box=lambda: Thing(history=None))

    def step(task):
        task.history.append(1)
        task.box.history = task.history

    task = resumed(construct, step, kind=SavesHistory, appends=False)
    assert task.history == [1] and task.box.history is task.history
    with pytest.raises(Mistake, match=r"task\.state_dict\(\)\['history'\] differs"):
        resumed(construct, step, kind=SavesHistory, appends=True)


@pytest.mark.slow
def test_the_state_of_other_libraries_is_accepted():
    ema_class = pytest.importorskip("diffusers.training_utils").EMAModel
    torchmetrics = pytest.importorskip("torchmetrics")

    def construct(task):
        task.average = ema_class(task.model.parameters(), decay=0.5)
        task.box = Thing(average=ema_class(task.model.parameters(), decay=0.5), mean=torchmetrics.MeanMetric())

    def step(task):
        task.model[0].bias.data += 1
        for average in (task.average, task.box.average):
            average.step(task.model.parameters())
        task.box.mean.update(task.average.optimization_step)

    task, straight = resumed(construct, lambda task: [step(task), step(task)]), launch(construct)[0]
    for each in (straight, straight, straight, task):
        step(each)
    for average in (task.average, task.box.average):
        torch.testing.assert_close(average.shadow_params, straight.average.shadow_params, rtol=0, atol=0)
    assert task.box.mean.compute() == 2
