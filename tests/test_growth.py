"""Costs that must not grow faster than the job. They are counted in calls, since a timed test would be flaky."""

import cProfile
import json
import pstats
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from scaffold.commands import report, runs, table
from scaffold.reports.curves import Curve, take_tables
from scaffold.training import EvalBatches, Recipe, Task, evaluate
from scaffold.training.parts import Parts
from scaffold.training.stepper import stepper_of


def calls_of(function, *arguments, **options):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments, **options)
    return pstats.Stats(profile).total_calls


class Agent(Task):
    def __init__(self):
        super().__init__(torch.nn.Linear(1, 1), Recipe(partial(torch.optim.SGD, lr=0.1)))

    def forward(self, batch):
        return {"loss": self.model(batch)}


def episode_as_list(length):
    return [{"action": number, "reward": 0.5} for number in range(length)]


def episode_as_object(length):
    return SimpleNamespace(steps=episode_as_list(length))


@pytest.mark.parametrize("episode", [episode_as_list, episode_as_object])
def test_a_validation_does_not_go_through_a_buffer_of_episodes(episode):
    calls = []
    for length in 100, 1000:
        task = Agent()
        task.memory = {"episodes": [episode(length) for _ in range(200)], "size": 200}
        calls.append(calls_of(evaluate, task, EvalBatches(torch.zeros(4, 1), 4), stop=lambda: False))
    assert calls[1] < 1.5 * calls[0]


def test_what_lies_beside_a_buffer_is_still_found_and_rolled_back():
    task = Agent()
    adapters = [None] * 40
    adapters[17] = SimpleNamespace(net=torch.nn.Linear(1, 1))
    task.memory = {"episodes": [episode_as_list(500) for _ in range(50)], "seen": [[1]], "adapters": adapters}
    assert "memory.adapters.17.net" in Parts.of(task).modules
    snapshot = stepper_of(task).snapshot()
    task.memory["seen"][0].append(2)
    task.memory["episodes"][7].pop()
    stepper_of(task).roll_back(snapshot)
    assert (task.memory["seen"], len(task.memory["episodes"][7])) == ([[1]], 500)


@pytest.mark.parametrize("command", [runs, table])
def test_ten_times_the_runs_take_at_most_ten_times_the_calls(command, reference, tmp_path):
    left_out = shutil.ignore_patterns("checkpoints", "launches", "images", "*.zip", "untracked")
    calls = []
    for count in 10, 100:
        for number in range(count):
            copy = shutil.copytree(reference(), tmp_path / f"{count}/{number}", ignore=left_out)
            config = copy / "config.yaml"
            config.write_text(config.read_text().replace("\nseed: 0", f"\nseed: {number}"))
            (copy / "code/diff.patch").write_text(f"+# edit {number}\n")
        calls.append(calls_of(command.main, [str(tmp_path / str(count))]))
    assert calls[1] < 10.5 * calls[0]


def test_a_table_and_a_long_vector_are_each_one_heat_map(reference, tmp_path):
    pytest.importorskip("matplotlib")
    run = shutil.copytree(reference(), tmp_path / "run")
    cells = {f"val/confusion/{row}/{column}": row for row in range(30) for column in range(30)}
    cells |= {f"val/recall/{index}": 0.5 for index in range(30)}
    (run / "metrics.jsonl").write_text(
        json.dumps({"step": 1, "val/loss": 1, "val/pair/0": 1, "val/pair/1": 1} | cells) + "\n"
    )
    report.main([str(run)])
    page = (run / "report.html").read_text()
    assert page.count("data:image/svg") == 5
    assert 'alt="val/confusion"' in page


def test_a_heat_map_has_each_cells_latest_value_in_its_place():
    curves = {
        f"m/{row}/{column}": Curve(None, [0, 100 * row + column], None, None) for row in (0, 1) for column in (10, 2)
    }
    curves["val/loss"] = loss = Curve(None, [1], None, None)
    assert take_tables(curves)["m"].tolist() == [[2, 10], [102, 110]]
    assert curves == {"val/loss": loss}
