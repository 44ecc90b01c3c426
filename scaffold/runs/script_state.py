"""Saves and restores the state outside the task: in the datasets, the user's modules, and the loop's variables.

What cannot be saved is *lost* if the loop has changed it, and a resume then stops. It is only a *suspect* if it may
well be a cache, as a module's global variable may. A resume then stops if the step that it redoes gives another result.
"""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

from scaffold.base.ownership import is_library_core, is_user_code
from scaffold.base.torch_adapter import gradient_hooks
from scaffold.building.data import Data
from scaffold.distributed.collectives import all_gather_object, gather_object, rank
from scaffold.nested import detach, to_device
from scaffold.runs.dataset_state import DatasetChanges
from scaffold.runs.loop_position import LOOP
from scaffold.runs.loop_variables import LoopVariables
from scaffold.state.changes import Lost
from scaffold.state.encoding import decode, encode
from scaffold.state.hashing import hash_of
from scaffold.state.watching import Watcher, is_plain
from scaffold.training import Task
from scaffold.training.parts import Parts
from scaffold.training.task_state import lost_on_any_rank


class ScriptState:
    """Create it before any dataset is read. Every rank must make the same calls.

    `task_ids` has the ids of the task's objects, which are saved with the task.
    """

    def __init__(self, task: Task, data: Data, task_ids: set[int]) -> None:
        self.task = task
        self.datasets = DatasetChanges(data, task_ids)
        self.suspects: list[str] = []  # of the checkpoint that was restored
        self._foreign = task_ids | {id(batches.dataset) for batches in data.by_name().values()}
        self._modules: dict[str, Watcher] = {}
        self._modules_after_first_step: dict[str, Watcher] = {}
        self._variables: LoopVariables | None = None
        self._stored: dict[str, Any] = {
            "values": {},
            "declared": [],
            "variables": {},
            "names": {},
            "hooks": {},
            "lost": {},
        }
        self._is_resumed = False
        self._follow_config = False

    def load_state_dict(self, by_rank: list[dict[str, Any]], follow_config: bool) -> None:
        """Restore the datasets and the modules, for a validation before the loop. `begin_loop` does the rest."""
        if not by_rank:
            return
        self._stored = by_rank[rank() % len(by_rank)]
        self._is_resumed = True
        self._follow_config = follow_config
        self.suspects = self._stored["suspects"]
        if self._stored["values"]:
            self._watch_modules()
            self._restore_values()

    def begin_loop(self) -> Lost:
        """Call this from within the user's loop. Return what this resume has lost, on any rank.

        What the script has changed above its loop is not saved, since it does that again in each launch.
        """
        if self._variables is not None:
            return {}
        self.datasets.watch_from_now()
        self._watch_modules()
        self._restore_values()
        self._variables = LoopVariables(self.task, self._foreign)
        lost = dict(self._stored["lost"])
        lost |= dict.fromkeys(self._undeclared(), "the code no longer has that name")
        if self._stored["variables"]:
            lost |= self._variables.load_state_dict(
                self._stored["variables"], self._stored["names"], self._follow_config
            )
        if self._is_resumed:
            lost |= self._variables.lost_position(self._stored["position"])
        return lost_on_any_rank(lost)

    def end_first_step(self) -> None:
        """Note what this launch's first step has changed in the modules. Each launch may set that up anew."""
        self._modules_after_first_step = {
            name: Watcher(sys.modules[name], name, self._foreign) for name in self._modules if name in sys.modules
        }

    def follow_position(self) -> None:
        """Call this from within the user's loop, before a save."""
        if self._variables is not None:
            self._variables.follow_position()

    def lost_hooks(self) -> Lost:
        """Return the parameters that have fewer gradient hooks than they had at the checkpoint, on any rank."""
        counts = self._count_hooks() if self._stored["hooks"] else {}
        lost = {}
        for name, count in self._stored["hooks"].items():
            if counts.get(name, 0) < count:
                lost[f"a hook on {name}"] = "a checkpoint cannot hold a hook; register it in the task's constructor"
        return lost_on_any_rank(lost)

    def value_of(self, name: str) -> Any:
        """Return the present value at the name of something that is lost."""
        if self._variables is None or name.startswith("data.") or name == LOOP:
            return None
        return self._variables.value_of(name)

    def state_dict(self) -> tuple[list[dict[str, Any]], Lost]:
        """Return the checkpoint's entry `script`, which only rank 0 gets whole, and what it lacks on any rank."""
        values, lost, suspects = self.datasets.changes()
        for name, watcher in self._modules.items():
            changed = watcher.changes()
            later = self._modules_after_first_step.get(name)
            values |= _values_to_restore(changed, later.changes() if later else {})
            suspects += changed.keys() - values.keys()
        for watcher in self._watchers():  # A restored value has changed too, though not in this launch.
            for name in self._stored["values"].keys() - values.keys():
                if watcher.has(name):
                    values[name] = watcher.value_of(name)

        declared = set(self._stored["declared"])
        for name in values.keys() - self._stored["values"].keys():
            if not all(watcher.was_unset(name) for watcher in self._watchers()):
                declared.add(name)

        variables: dict[str, Any] = {}
        names: dict[str, list[str]] = {}
        position = None
        lost_position: Lost = {}  # It is not stored, because an edit of the script can mend it.
        if self._variables is not None:
            variables, lost_variables = self._variables.state_dict()
            names = self._variables.names()
            lost |= lost_variables
            position = self._variables.position()
            lost_position = self._variables.lost_position(None)
        lost = lost_on_any_rank(lost)
        own = {
            "values": encode({name: value for name, value in sorted(values.items()) if is_plain(value)}, "script"),
            "declared": sorted(declared.intersection(values)),  # the values that the code gives a first value
            "variables": variables,
            "names": names,
            "position": position,
            "hooks": self._count_hooks(),
            "lost": lost,
            "suspects": sorted(set().union(*all_gather_object(suspects))),
        }
        if len(set(all_gather_object(hash_of(own)))) == 1:
            return [own], lost | lost_position
        return gather_object(to_device(detach(own), "cpu")), lost | lost_position

    def _watch_modules(self) -> None:
        self._modules = {module.__name__: Watcher(module, module.__name__, self._foreign) for module in _user_modules()}

    def _watchers(self) -> list[Watcher]:
        return [*self.datasets.watchers.values(), *self._modules.values()]

    def _restore_values(self) -> None:
        values = decode(self._stored["values"])
        for name in self._undeclared():
            values.pop(name, None)
        for watcher in self._watchers():
            watcher.restore(values)

    def _undeclared(self) -> list[str]:
        """Return the saved values that had a first value in the code, and have none now, as after a renaming."""
        return [name for name in self._stored["declared"] if not any(each.has(name) for each in self._watchers())]

    def _count_hooks(self) -> dict[str, int]:
        counts = {}
        for module_name, module in Parts.of(self.task).modules.items():
            for name, parameter in module.named_parameters(f"task.{module_name}"):
                count = _count_hooks_of_user(parameter)
                if count:
                    counts[name] = count
        return counts


def _values_to_restore(changed: dict[str, Any], changed_later: dict[str, Any]) -> dict[str, Any]:
    """Choose among a module's changed variables. `changed_later` are those that have changed since the first step.

    A plain value beside a cache may describe that cache, and would be wrong without it. A flag or a path that the first
    step has set may stand for something that each launch has to set up.
    """
    values: dict[str, Any] = {}
    if all(map(is_plain, changed.values())):
        values |= {name: value for name, value in changed.items() if type(value) not in (bool, str)}
    if all(map(is_plain, changed_later.values())):
        values |= {name: value for name, value in changed_later.items() if name in changed}
    return values


def _count_hooks_of_user(parameter: Tensor) -> int:
    functions = [getattr(hook, "func", hook) for hook in gradient_hooks(parameter)]
    modules = [str(getattr(function, "__module__", "")) for function in functions]
    return sum(not is_library_core(module) and not module.startswith("torch.distributed") for module in modules)


def _user_modules() -> list[ModuleType]:
    modules = []
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module.__name__ == name and is_user_code(name):
            modules.append(module)
    return modules
