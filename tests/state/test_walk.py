"""The walk sees what the saver sees, under names that never change, and knows whose code it is in."""

import functools
import importlib
import os
import random
import site
import subprocess
import sys
import sysconfig
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from scaffold.base.imports import is_installed
from scaffold.base.ownership import is_user_code, targets_as_user_code
from scaffold.state.objects import Kind
from scaffold.state.rngs import RngSet
from scaffold.state.snapshot import Snapshot
from scaffold.state.walk import walk
from tests.state.launches import Thing

GLOBAL_RNG = random.Random(0)


class Holder:
    __slots__ = ("__dict__", "slot")
    shared = random.Random(1)

    def __call__(self):
        return GLOBAL_RNG.random()


def holder_of_rngs():
    enclosed = random.Random(2)
    holder = Holder()
    holder.net = nn.Sequential(nn.Linear(1, 1))
    holder.net[0].rng = random.Random(3)
    holder.table = {"name": random.Random(4), (1, 2): deque([random.Random(5)])}
    holder.call = functools.partial(print, random.Random(6), end=random.Random(7))
    holder.closure = lambda default=random.Random(8): enclosed  # noqa: B008
    holder.method = random.Random(9).choice
    holder.slot = random.Random(10)
    holder.unsaved = holder.pickled = ()
    return holder


def test_rngs_are_found_in_the_order_and_under_the_names_that_the_seeds_of_stored_runs_use():
    assert [name for name, _ in RngSet(holder_of_rngs()).held] == [
        *(".shared", ".slot", f"{__name__}.GLOBAL_RNG", ".table.name", ".closure.enclosed", ".method.__self__"),
        *(".net.0.rng", ".table.1.0", ".call.args.0", ".call.keywords.end", ".closure.__defaults__.0"),
    ]


def test_a_snapshot_has_the_paths_that_stored_checkpoints_use():
    tracked = Snapshot(holder_of_rngs(), lambda _: False).tracked.values()
    assert {each.path for each in tracked if isinstance(each.value, random.Random)} == {
        *(("shared",), ("slot",), ("table", ("name",)), ("method", "__self__"), ("table", 1, 0)),
        *(("call", "args", 0), ("call", "keywords", ("end",)), ("closure", "__defaults__", 0)),
        *(("net", "_modules", ("0",), "rng"), ("closure", "__closure__", 0, "cell_contents")),
    }


def object_array(item):
    array = np.array(["text", None], object)
    array[1] = item
    return array


@pytest.mark.parametrize(
    "hold",
    [object_array, lambda net: {net}, lambda net: frozenset([net]), lambda net: {net: 1}, lambda net: Thing(net=net)],
)
def test_a_module_is_found_in_any_holder(hold):
    net = nn.Linear(1, 1)
    nodes = walk([hold(net)], enter=lambda node: node.kind is Kind.HOLDER, follow_sets=True)
    assert [node.value for node in nodes if isinstance(node.value, nn.Module)] == [net]


def test_by_default_nothing_is_yielded_that_would_change_the_hash_of_a_dataset():
    dataset = [{("a", "b"), random.Random()}, object_array(3), bytearray(b"ab"), defaultdict(lambda: GLOBAL_RNG)]
    assert [node.name for node in walk(dataset)] == ["", ".0", ".1", ".2", ".3"]


def test_enter_keeps_a_node_but_not_its_contents_and_stop_at_drops_both():
    root = {"list": [1], "tuple": (2,)}
    assert [node.name for node in walk(root, "x", enter=lambda node: node.name != "x.list")] == [
        *("x", "x.list", "x.tuple", "x.tuple.0")
    ]
    assert [node.name for node in walk(root, "x", stop_at=(list,))] == ["x", "x.tuple", "x.tuple.0"]


def test_the_walk_does_not_grow_with_the_samples_but_sees_every_module():
    samples = [[index] for index in range(5_000)]
    assert len(list(walk({"samples": samples}))) == 2 + 2 * 100
    modules = [nn.Identity() for _ in range(150)]
    assert sum(isinstance(node.value, nn.Module) for node in walk(modules)) == 150


def test_code_is_installed_by_where_packages_are_and_not_by_the_name_of_its_folder(tmp_path, monkeypatch):
    for folder in ("site-packages", "overlay/library-1.0.dist-info"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site-packages"), str(tmp_path / "overlay")])
    installed = torch.__file__, random.__file__, site.getsitepackages()[-1], tmp_path / "overlay/library.py"
    own = __file__, tmp_path / "site-packages/mine.py", sysconfig.get_path("stdlib") + "-mine/a.py"
    assert all(is_installed(str(path)) for path in installed)
    assert not any(is_installed(str(path)) for path in own)


@pytest.fixture
def installed_project(tmp_path, monkeypatch):
    """The user's package, as `pip install --target` leaves it. Its dataset uses a global RNG of another module."""
    (tmp_path / "project-1.0.dist-info").mkdir()
    package = tmp_path / "installed_project"
    package.mkdir()
    (package / "noise.py").write_text("import random\nRNG = random.Random()\ndef noise(): return RNG.random()\n")
    (package / "__init__.py").write_text("from .noise import noise\nclass Data:\n    def read(self): return noise()\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("installed_project")
    del sys.modules["installed_project"], sys.modules["installed_project.noise"]


def test_an_installed_package_is_the_users_while_a_target_names_it_also_in_a_new_process(installed_project):
    dataset = installed_project.Data()
    assert RngSet(dataset).held == []
    with targets_as_user_code({"data": {"transforms": [{"_target_": "installed_project.Data"}]}}):
        assert [name for name, _ in RngSet(dataset).held] == ["installed_project.noise.RNG"]
        # Like a spawned loader worker, this process inherits only the environment and the search path.
        script = (
            f"import sys; sys.path = {sys.path!r}; import installed_project\n"
            "from scaffold.base.ownership import is_user_code; print(is_user_code('installed_project.noise'))"
        )
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
    assert RngSet(dataset).held == []
    assert not any(name.startswith("SCAFFOLD_TARGET") for name in os.environ)


def test_no_target_makes_a_library_the_users_but_the_examples_always_are():
    libraries = "torch.nn", "numpy", "functools", "omegaconf", "transformers.models", "timm", "scaffold.training.task"
    with targets_as_user_code({name: {"_target_": f"{name}.Thing"} for name in libraries}):
        assert not any(map(is_user_code, libraries))
    for folder in ("tasks", "models", "datasets"):
        package = importlib.import_module(f"scaffold.{folder}")
        assert all(
            is_user_code(f"scaffold.{folder}.{file.stem}") for file in Path(package.__file__).parent.glob("*.py")
        )
