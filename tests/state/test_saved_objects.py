"""Whatever a step changes in the objects that a task holds comes back in place, or is named."""

import codecs
import copy
import datetime
import functools
import importlib
import io
import itertools
import logging
import pickle
import random
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm

from scaffold.errors import Mistake
from scaffold.state.encoding import decode, encode
from scaffold.state.renames import RENAMES
from scaffold.training import Learner, Task, task_state
from scaffold.training.parts import parts_by_name
from tests.state.launches import Thing, launch, load, resumed, sets, stored


class Slotted:
    __slots__ = ("first", "second")


@dataclass(frozen=True)
class Cell:
    row: int


Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def warnings(caplog, request):
    """A test that does not ask for them must give none."""
    caplog.set_level(logging.WARNING)
    yield lambda: caplog.messages
    if "warnings" not in request.function.__code__.co_varnames:
        assert [record.getMessage() for record in caplog.get_records("call")] == []


def leaf(rng):
    return rng.choice(
        [
            *(rng.random(), rng.randrange(9), str(rng.randrange(9)), None, np.float32(rng.random()), Cell(3)),
            *(np.full((2, 2), rng.random()), torch.full((3,), rng.random()), np.full(9000, rng.random()), (1, "a")),
        ]
    )


def change_at_random(rng, root, moves):
    """Add, rebind, remove and overwrite, anywhere in a graph, with values that are new or that it has already."""
    for _ in range(moves):
        objects = list(canonical(root)[1])
        fresh = [Thing(), Slotted(), [], {}, OrderedDict(), defaultdict(list), deque(maxlen=3), SimpleNamespace()]
        value = rng.choice([leaf(rng), rng.choice(fresh), rng.choice(fresh), rng.choice(objects)])
        value = rng.choice([value, value, value, (value, 1), Pair(value, []), {Cell(1): value}, {2, 3}])
        target, removes = rng.choice(objects), rng.random() < 0.15
        name = rng.choice(["first", "second"])
        if isinstance(target, np.ndarray | torch.Tensor):
            target[0] = rng.random()
        elif isinstance(target, set):
            target.add(rng.randrange(5))
        elif isinstance(target, dict):
            key = rng.choice([name, 7, (1, 2), Cell(2)])
            target.pop(key, None) if removes else target.update({key: value})
        elif isinstance(target, list | deque):
            target.pop() if removes and target else target.insert(0, value) if len(target) < 3 else target.reverse()
        elif removes and hasattr(target, name):
            delattr(target, name)
        else:
            setattr(target, name, value)


def canonical(root):
    """A text that is equal only for graphs with the same types, values, order and sharing; and the graph's objects."""
    objects, numbers, lines = [], {}, []

    def spelled(value):
        if isinstance(value, tuple):
            return type(value).__name__, *map(spelled, value)
        if value is None or isinstance(value, int | float | str | np.generic | Cell):
            return repr(value)
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    spelled(root)
    for value in objects:
        if isinstance(value, np.ndarray | torch.Tensor):
            content = str(value.dtype), tuple(value.shape), value[:2].tolist()
        elif isinstance(value, dict):
            content = getattr(value, "default_factory", None), spelled(tuple(value.items()))
        elif isinstance(value, list | deque | set):
            content = getattr(value, "maxlen", None), spelled(tuple(sorted(value) if type(value) is set else value))
        else:
            content = [(name, spelled(getattr(value, name))) for name in ("first", "second") if hasattr(value, name)]
        lines.append(f"{type(value).__name__} {content}")
    return lines, objects


def test_random_graphs_with_sharing_and_cycles_are_equal_after_a_save_and_a_restore():
    for seed in range(30):

        def construct(task, seed=seed):
            task.graph = Thing()
            change_at_random(random.Random(seed), task.graph, 40)

        task, state = launch(construct)
        change_at_random(random.Random(-seed - 1), task.graph, 40)
        expected, data = canonical(task.graph)[0], stored(state)
        later, later_state = launch(construct)
        assert load(later_state, data) == []
        assert canonical(later.graph)[0] == expected, seed
        for each in (task, later):  # Both continue identically, and the second launch's own checkpoint is whole too.
            change_at_random(random.Random(seed + 999), each.graph, 20)
        third, third_state = launch(construct)
        load(third_state, stored(later_state))
        assert canonical(third.graph)[0] == canonical(task.graph)[0], seed
        if not load(state, data):  # as `load_best` goes back
            assert canonical(task.graph)[0] == expected, seed


def test_objects_are_restored_in_place_and_what_no_step_changed_follows_the_constructor():
    task, state = launch(sets(env=lambda: Thing(limit=5, at=0, rows=[], table=np.zeros(3), plan=[5, 0])))
    task.env.at, task.env.table[1], task.env.plan[1] = 3, 7, 1
    task.env.rows.append("a")
    later, later_state = launch(sets(env=lambda: Thing(limit=9, at=0, rows=[], table=np.zeros(3), plan=[9, 0])))
    env, rows, table = later.env, later.env.rows, later.env.table
    load(later_state, stored(state))
    assert later.env is env and env.rows is rows and env.table is table
    assert (env.limit, env.at, rows, table.tolist(), env.plan) == (9, 3, ["a"], [0, 7, 0], [9, 1])


@pytest.mark.parametrize("pool", [list, deque, dict])
def test_modules_that_steps_add_come_back_whole_and_still_tied(pool):
    def step(task):
        lstm = nn.LSTM(2, 100)
        lstm.twin = lstm.weight_ih_l0
        opponents = [copy.deepcopy(task.model).requires_grad_(False).eval(), lstm]
        task.pool.update(enumerate(opponents)) if pool is dict else task.pool.extend(opponents)
        task.expected = lstm(torch.ones(1, 2))[0]
        task.model[0].bias.data += 1

    task = resumed(sets(pool=pool), step)
    past, lstm = task.pool[0], task.pool[1]
    assert (past[0].bias + 1).equal(task.model[0].bias)
    assert not past.training and not past[0].weight.requires_grad and type(past[0].weight) is nn.Parameter
    assert lstm.twin is lstm.weight_ih_l0 and lstm.twin.requires_grad
    assert lstm(torch.ones(1, 2))[0].equal(task.expected)


def test_an_agent_with_its_own_network_and_optimizer_goes_on_as_if_it_had_never_stopped():
    def construct(task):
        net = nn.Sequential(nn.Linear(2, 200), nn.BatchNorm1d(200), nn.Linear(200, 200))
        optimizer = torch.optim.Adam(net.parameters())
        task.agent = Thing(net=net, optimizer=optimizer, decay=torch.optim.lr_scheduler.StepLR(optimizer, 1))

    def step(task):
        task.agent.optimizer.zero_grad()
        task.agent.net(torch.eye(2)).square().sum().backward()
        task.agent.optimizer.step()
        task.agent.decay.step()

    task, straight = resumed(construct, step), launch(construct)[0]
    for each in (straight, straight, task):
        step(each)
    torch.testing.assert_close(task.agent.net.state_dict(), straight.agent.net.state_dict(), rtol=0, atol=0)


def test_the_models_counters_modes_unsaved_buffers_and_pruning_come_back():
    def construct(task):
        task.model.calls = 0
        task.model.register_buffer("memory", torch.zeros(0))
        task.model.register_buffer("scratch", torch.zeros(2), persistent=False)

    def step(task):
        task.model.calls += 1
        task.model.memory = torch.ones(3)
        task.model.scratch += 2
        prune.l1_unstructured(task.model[0].eval(), "weight", 0.5)

    model = resumed(construct, step).model
    assert (model.calls, model.memory.tolist(), model.scratch.tolist()) == (1, [1, 1, 1], [2, 2])
    model[0].weight_orig.data += 1
    model(torch.ones(2))
    assert (model[0].training, int((model[0].weight == 0).sum())) == (False, 2)


def test_functions_classes_and_closures_that_have_no_name_of_their_own_come_back():
    def construct(task):
        width, count = 3, 0

        def tick():
            nonlocal count
            count += 1
            return count

        task.tick, task.row = tick, namedtuple("Row", "a b")
        task.table = defaultdict(lambda: defaultdict(lambda: np.zeros(width)))

    def step(task):
        start = task.tick() + 4
        task.table["a"]["b"][0] = 1
        task.rows, task.fresh = [task.row(1, 2)], defaultdict(lambda: start)
        task.call = functools.partial(task.model.forward, torch.ones(2))

    task = resumed(construct, step)
    assert (task.table["a"]["b"].tolist(), task.table["a"]["new"].tolist()) == ([1, 0, 0], [0, 0, 0])
    assert (task.tick(), task.fresh["new"], type(task.rows[0])) == (2, 5, task.row)
    assert task.call().equal(task.model(torch.ones(2)))


VALUES = [
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), Path("a/b"), range(3), slice(2), 1j, ..., torch.relu, np.sin),
    *(torch.bfloat16, torch.device("cpu"), np.dtype(">i2"), Counter("aab"), frozenset({1}), bytearray(b"a"), int),
    *(torch.ones(2, 3).T, torch.eye(2).to_sparse(), torch.ones((), dtype=torch.bfloat16), torch.ones(0), np.array(3)),
    *(np.ones((2, 3)).T, np.zeros(2, [("a", "f4"), ("b", "U2")]), np.array([[1], None], object), np.zeros((0, 2))),
    *(torch.ones(2, 2).max(0), torch.distributions.Categorical(torch.ones(2)), torch.ones(2, requires_grad=True)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_that_a_step_assigns_comes_back_with_its_type(value):
    restored = resumed(sets(), lambda task: setattr(task, "box", Thing(value=value))).box.value
    assert (type(restored), repr(restored)) == (type(value), repr(value))
    assert getattr(restored, "strides", None) == getattr(value, "strides", None)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random, torch.Generator])
def test_an_rng_that_a_step_creates_continues_where_it_was(make):
    def draw(rng):
        return torch.rand((), generator=rng).item() if make is torch.Generator else rng.random()

    def step(task):
        task.rng = make()
        draw(task.rng)
        task.expected = draw(copy.deepcopy(task.rng))

    task = resumed(sets(), step)
    assert draw(task.rng) == task.expected


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_view_still_writes_through_and_a_long_chain_needs_no_recursion(zeros):
    def step(task):
        task.new = zeros((3, 2))
        task.rows = task.old[1], task.new[:, 1]
        task.chain = functools.reduce(lambda rest, _: Thing(rest=rest), range(5000), None)

    task = resumed(sets(old=lambda: zeros((3, 2))), step)
    for row in task.rows:
        row += 1
    assert (task.old.tolist(), task.new.tolist()) == ([[0, 0], [1, 1], [0, 0]], [[0, 1]] * 3)
    assert functools.reduce(lambda link, _: link.rest, range(5000), task.chain) is None


LOADER = DataLoader(TensorDataset(torch.arange(9)))


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: (n for n in range(9)), lambda: iter(LOADER), lambda: itertools.cycle(LOADER)]
)
def test_what_has_changed_and_cannot_be_stored_is_named_unless_it_is_listed_as_unsaved(make, warnings):
    construct = sets(env=lambda: Thing(source=make(), at=0))
    task, state = launch(construct)
    task.env.at = 1
    next(task.env.source)
    data = [stored(state), stored(state)][-1]
    later, state = launch(construct)
    assert (load(state, data), later.env.at) == (["task.env.source"], 1)
    assert load(launch(construct, unsaved=("env.source",))[1], data) == []
    [warning] = warnings()
    assert warning.startswith("task.env.source is not restored")


def test_a_dataset_is_not_saved_and_one_that_has_grown_is_named(warnings):
    task, state = launch(sets(data=lambda: TensorDataset(torch.zeros(10**6))))
    task.data.reads = 5
    assert len(stored(state)) < 10**4
    assert warnings() == []
    task.data.tensors = (torch.zeros(3),)
    assert state.state_dict()["lost"].keys() == {"data"}


def test_files_locks_loggers_and_progress_bars_are_left_alone_without_a_word(tmp_path):
    def construct(task):
        task.file, task.lock, task.log = (tmp_path / "a").open("a"), threading.Lock(), logging.getLogger("mine")
        task.bar, task.late, task.files, task.unused = tqdm(total=9, file=io.StringIO()), None, {}, itertools.count()

    def step(task):
        print("a line", file=task.file)
        task.bar.update(5)
        task.late, task.files["b"] = (tmp_path / "b").open("a"), (tmp_path / "c").open("a")
        task.report, task.guarded = task.log.info, Thing(lock=threading.RLock(), log=task.log)

    task = resumed(construct, step)
    assert (task.bar.n, task.late, task.files, task.file.closed) == (0, None, {}, False)
    with task.guarded.lock:
        assert task.guarded.log is task.log


def test_what_the_task_lists_as_unsaved_is_left_out_at_any_depth():
    def construct(task):
        task.model.cache, task.teacher, task.notes = {}, nn.Linear(300, 300), {"kept": 0}

    task, state = launch(construct, unsaved=("model.cache", "teacher", "notes.late", "rows"))
    task.model.cache[1], task.notes["kept"], task.notes["late"], task.rows = torch.ones(10**5), 1, 2, iter([])
    data = stored(state)
    later, state = launch(construct, unsaved=type(task).unsaved)
    assert (load(state, data), later.model.cache, later.notes) == ([], {}, {"kept": 1})
    assert len(data) < 10**4
    with pytest.raises(Mistake, match=r"covers model\.0\.weight, which is in that module's state dict"):
        launch(sets(), unsaved=("model.0",))


class Simulator:
    unpickled = 0

    def __init__(self, model):
        self.clock, self.model = itertools.count(), model

    def __setstate__(self, state):
        Simulator.unpickled += 1
        vars(self).update(state)


def test_only_a_task_that_lists_an_object_as_pickled_unpickles_it(warnings):
    def construct(task):
        task.world = Thing(simulator=Simulator(task.model))
        task.same = [task.world.simulator]

    task, state = launch(construct, pickled=("world.simulator",))
    next(task.world.simulator.clock)
    data, before = stored(state), Simulator.unpickled
    assert "task.world.simulator" in load(launch(construct)[1], data)
    assert "`pickled` does not list world.simulator" in warnings()[0]
    assert Simulator.unpickled == before
    later, state = launch(construct, pickled=("world.simulator",))
    assert load(state, data) == []
    simulator = later.world.simulator
    assert next(simulator.clock) == 1 and simulator.model is later.model and later.same[0] is simulator


class RebuiltFromArguments(Thing):
    def __reduce__(self):
        return functools.partial(RebuiltFromArguments, position=0), ()


def test_a_class_that_pickles_less_than_its_state_is_named_and_one_that_cannot_be_pickled_fails_at_once(warnings):
    construct = sets(env=lambda: RebuiltFromArguments(position=0))
    task, state = launch(construct, pickled=("env",))
    task.env.position = 4
    assert load(launch(construct, pickled=("env",))[1], stored(state)) == ["task.env"]
    assert "pickle does not bring back its env.position" in warnings()[0]
    with pytest.raises(Mistake, match="lists env, but pickling it fails"):
        launch(sets(env=lambda: Thing(lock=threading.Lock())), pickled="env")[1].check_storable()


def test_packed_objects_name_no_global_and_are_never_read_as_weights():
    packed = encode(list(range(2000)), "x", pack_large=True)
    assert decode(packed, torch.device("cpu")) == list(range(2000))
    with pytest.raises(Mistake, match="only weights were expected"):
        decode(packed)
    packed["pieces"]["x"]["bytes"] = torch.frombuffer(bytearray(pickle.dumps(print)), dtype=torch.uint8)
    with pytest.raises(pickle.UnpicklingError, match=r"not builtins\.print"):
        decode(packed, torch.device("cpu"))


def test_a_large_constant_within_an_object_is_not_stored_unless_a_resume_could_not_make_it(warnings):
    def construct(value):
        return sets(scorer=lambda: Thing(table=torch.full((10**5,), value), words=dict.fromkeys(range(10**4))))

    data = stored(launch(construct(1.0))[1])
    assert len(data) < 10**4
    assert load(launch(construct(1.0))[1], data) == warnings() == []
    assert load(launch(construct(2.0))[1], data, follow_config=True) == []
    assert load(launch(construct(2.0))[1], data) == ["task.scorer.table"]
    later, state = launch(construct(2.0))
    assert load(state, stored(launch(construct(1.0), keeps_constants=True)[1])) == []
    assert later.scorer.table.eq(1).all()


def test_a_replay_buffer_takes_no_more_room_than_torch_save_gives_it():
    task, state = launch(sets(memory=deque))
    task.memory += [(np.full(4, n, "f"), n % 2, 1.0, torch.ones(4), {"done": False}) for n in range(2000)]
    torch.save(task.memory, file := io.BytesIO())
    assert len(stored(state)) < len(file.getvalue())


def test_a_class_or_an_attribute_that_the_code_has_dropped_is_named_and_the_rest_comes_back(monkeypatch, warnings):
    task, state = launch(sets(gone=list, kept=list))
    task.gone.append(1)
    task.kept.append(2)
    task.cell = Cell(1)
    data = stored(state)
    monkeypatch.delitem(globals(), "Cell")
    later, state = launch(sets(kept=list))
    assert (sorted(load(state, data)), later.kept) == (["task.cell", "task.gone"], [2])
    assert any("the code has no" in warning for warning in warnings())


def test_an_object_whose_class_has_lost_a_slot_is_named_and_the_rest_comes_back(monkeypatch, warnings):
    task, state = launch(sets(kept=list))
    task.kept.append(2)
    task.cell = Cell(1)
    data = stored(state)
    monkeypatch.setitem(globals(), "Cell", type("Cell", (), {"__slots__": ("column",)}))
    later, state = launch(sets(kept=list))
    assert (load(state, data), later.kept, hasattr(later, "cell")) == (["task.cell"], [2], False)
    assert any("Cell no longer has all the attributes" in warning for warning in warnings())


def test_a_hook_that_a_step_registers_outlives_later_hooks_and_a_frozen_tensor_stays_frozen(monkeypatch):
    def construct(task):
        monkeypatch.setattr(RemovableHandle, "next_id", 0)  # as in a new process
        task.head = nn.Linear(1, 1)

    def step(task):
        task.model.register_forward_hook(lambda module, inputs, output: 0 * output)
        task.head.bias.requires_grad_(False)

    task = resumed(construct, step)
    task.model.register_forward_hook(print).remove()
    assert not task.model(torch.ones(2)).any()
    assert (task.head.weight.requires_grad, task.head.bias.requires_grad) == (True, False)


def test_a_copy_of_a_module_with_a_hook_comes_back_though_hooks_are_numbered_differently():
    def construct(task):
        task.model.register_forward_hook(lambda module, inputs, output: 0 * output)

    task = resumed(construct, lambda task: setattr(task, "past", copy.deepcopy(task.model)))
    assert not task.past(torch.ones(2)).any()


def test_a_learner_that_a_step_makes_anew_gives_its_state_to_the_constructors():
    def step(task):
        task.learner = Learner(task.model, task.recipe)
        task.learner.skips_in_a_row = 3

    learner = resumed(sets(), step).learner
    assert (learner.skips_in_a_row, learner.strategy.module) == (3, learner.module)


def test_a_config_that_a_step_changes_is_named_and_one_that_it_reads_is_not(warnings):
    task, state = launch(sets(read=lambda: OmegaConf.create({"a": 1, "b": "${a}"}), changed=OmegaConf.create))
    task.changed.beta = task.read.b
    assert state.state_dict()["lost"].keys() == {"changed"}


def test_a_new_object_around_a_handle_is_never_restored_without_it(warnings):
    task, state = launch(sets(reader=lambda: None, files=lambda: None, own=lambda: None))
    task.reader, task.files = codecs.getreader("utf-8")(io.BytesIO()), {"a": [io.StringIO()]}
    task.own = Thing(lines=3, file=io.StringIO())
    data, reader = stored(state), task.reader
    later, later_state = launch(sets(reader=lambda: None, files=lambda: None, own=lambda: None))
    assert (load(later_state, data), later.reader, later.files, later.own) == (["task.own"], None, None, None)
    load(state, data)  # as `load_best` does
    assert task.reader is reader


def test_a_slot_of_the_task_that_a_step_first_sets_comes_back():
    class Counting(Task):
        __slots__ = ("count",)

    assert resumed(sets(), lambda task: setattr(task, "count", 3), kind=Counting).count == 3


def test_a_save_searches_the_task_for_its_parts_once(monkeypatch):
    _, state = launch(sets())
    state.check_storable()  # The first use also searches for RNGs.
    searches = []
    monkeypatch.setattr(task_state, "parts_by_name", lambda task: searches.append(task) or parts_by_name(task))
    assert state.state_dict()["task"].keys() == {"model", "learner"}
    assert len(searches) == 1


@pytest.mark.parametrize("old_name", RENAMES)
def test_each_renamed_class_or_function_is_found_under_its_stored_name(old_name, monkeypatch):
    new_module, new_name = RENAMES[old_name].split(":")
    current = getattr(importlib.import_module(new_module), new_name)
    old_module, name = old_name.split(":")

    def stand_in():
        pass

    stand_in.__module__, stand_in.__qualname__ = old_module, name
    task, state = launch(sets())
    task.box = Thing(held=stand_in)
    with monkeypatch.context() as old_release:
        old_release.setitem(sys.modules, old_module, SimpleNamespace(**{name: stand_in}))
        data = stored(state)
    later, state = launch(sets())
    assert load(state, data) == []
    assert later.box.held is current


class Moved(Thing):
    def double(self):
        return 2 * self.count


@dataclass
class MovedRecord:
    count: int


def test_renames_also_apply_to_methods_pickled_objects_and_records_in_state_dicts(monkeypatch):
    task, state = launch(sets(), pickled="whole")
    task.method, task.whole = Moved(count=2).double, Moved(count=3)
    data, record = stored(state), encode(MovedRecord(4), "x")
    for name in ("Moved", "MovedRecord"):
        monkeypatch.setitem(globals(), f"New{name}", globals()[name])
        monkeypatch.delitem(globals(), name)
        monkeypatch.setitem(RENAMES, f"{__name__}:{name}", f"{__name__}:New{name}")
    later, state = launch(sets(), pickled="whole")
    assert load(state, data) == []
    assert (later.method(), later.whole.double(), decode(record).count) == (4, 6, 4)
