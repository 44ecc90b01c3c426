"""Saves and restores the local variables of the user's training function, such as a counter or a running mean.

A resume runs that function from its top, so each variable first gets its initial value again. When the loop asks for
its first step, the variables get the values that they had at the checkpoint. They are recorded in the same way as
the task's attributes, as changes since that moment (`state/changes.py`).
"""

import ctypes
import gc
import inspect
import sys
from collections.abc import Collection, Iterator
from types import FrameType, FunctionType
from typing import Any

from torch.utils.data import DataLoader, Dataset

from scaffold.base.markers import Handle
from scaffold.base.ownership import is_library_core, is_user_code
from scaffold.runs.loop_position import LOOP, Position, lost_position, position_of
from scaffold.state.attribute_names import describe_renaming
from scaffold.state.changes import Baseline, Lost, SavedSeparately
from scaffold.state.objects import PLAIN, Kind
from scaffold.state.recording import record_changes
from scaffold.state.restoring import restore_changes
from scaffold.state.snapshot import entry_at
from scaffold.state.walk import walk
from scaffold.training import Task
from scaffold.training.task_state import load_part, saved_parts, weight_memory


class _Variables:
    """Holds one function's variables as attributes."""


class _Functions:
    """Holds the `_Variables` of each function, by its name. It takes the place of the task in a `Baseline`."""

    unsaved = ()
    pickled = ()
    rngs: list[Any]


class LoopVariables:
    """The variables of the user's functions that are running when this is created. `foreign` ids are left alone."""

    def __init__(self, task: Task, foreign: Collection[int]) -> None:
        self._task = task
        self._frames = {frame.f_code.co_name: frame for frame in user_frames()}
        self._functions = _Functions()
        self._names: dict[str, set[str]] = {}
        self._first_position = position_of(user_frames())
        self._lost_position = lost_position(user_frames())
        self._saved_position: Position | None = None  # It is kept only once the steps have moved on to another loop.
        held: list[Any] = []
        for function, frame in self._frames.items():
            variables = {name: value for name, value in _read(frame).items() if not _is_the_loop(value)}
            self._names[function] = set(variables)
            setattr(self._functions, function, _Variables())
            vars(getattr(self._functions, function)).update(variables)
            held += variables.values()

        foreign = {id(task), *foreign}
        self._weight_memory: set[int] = set()
        if any(type(value) not in PLAIN and not isinstance(value, Task | Handle | FunctionType) for value in held):
            # A variable may refer to a part of the task, which the task saves.
            foreign.update(id(node.value) for node in walk(task, follow_globals=False))
            self._weight_memory = weight_memory(saved_parts(task))
        # A `Baseline` does not look into a DataLoader, whose generator orders each pass.
        loaders = [value for value in held if isinstance(value, DataLoader)]
        self._functions.rngs = [node.value for node in walk(loaders, stop_at=(Dataset,)) if node.kind is Kind.RNG]
        self._baseline = Baseline(self._functions, self._weight_memory, foreign)

    def position(self) -> Position | None:
        """Return where the steps are asked for, or None if that has always been one place."""
        return self._saved_position

    def follow_position(self) -> None:
        """Call this from within the loop. Another loop, or another call of a function, may be running by now."""
        frames = user_frames()
        position = position_of(frames)
        if self._saved_position or position != self._first_position:
            self._saved_position = position
        for frame in frames:
            if frame.f_code.co_name in self._frames:
                self._frames[frame.f_code.co_name] = frame

    def lost_position(self, saved: Position | None) -> Lost:
        """Return the reason, if there is one, why a resume cannot continue where a checkpoint was saved."""
        if saved is not None and saved != self._first_position:
            return {LOOP: "its steps had moved on to a later loop. Skip the earlier one with `if run.step < …`"}
        return self._lost_position

    def state_dict(self) -> tuple[dict[str, Any], Lost]:
        """Return the changes, and the variables that cannot be stored."""
        self._refresh()
        separate = SavedSeparately(part_ids=(), weight_memory=self._weight_memory, seeded_rng_ids=())
        changes = record_changes(self._baseline, separate, keeps_constants=False)
        if changes.sharded:
            return {}, dict.fromkeys(self._frames, "its variables hold sharded tensors, which only the task can save")
        return changes.pieces, changes.lost

    def names(self) -> dict[str, list[str]]:
        """Return the variables that each function has set above its loop."""
        return {function: sorted(names) for function, names in self._names.items()}

    def load_state_dict(self, pieces: dict[str, Any], names: dict[str, list[str]], follow_config: bool) -> Lost:
        """Give the variables their saved values, and return those that could not be restored."""
        own_pieces = pieces if pieces.keys() <= vars(self._functions).keys() else {}
        result = restore_changes(self._baseline, own_pieces, [], self._task.recipe.device, follow_config)
        for name, owner, state_dict in result.states_to_load:
            load_part(name, owner, state_dict)
        for function, frame in self._frames.items():
            variables = vars(getattr(self._functions, function))
            _write(frame, variables)
            renaming = describe_renaming(variables, names.get(function, ()), self._names[function])
            if renaming:
                result.lost[function] = f"among that function's variables, {renaming}"
        for function in pieces.keys() - own_pieces.keys():
            if pieces[function]:
                result.lost[function] = "the loop was in a function of that name, and had variables there"
        return result.lost

    def value_of(self, name: str) -> Any:
        """Return the present value at a name such as `train.counter`."""
        self._refresh()
        return entry_at(self._functions, name).value

    def _refresh(self) -> None:
        """Copy the variables into `_functions`. Of those that the loop's body creates, only numbers and text count."""
        for function, frame in self._frames.items():
            variables = vars(getattr(self._functions, function))
            variables.clear()
            for name, value in _read(frame).items():
                if name in self._names[function] or type(value) in PLAIN:
                    variables[name] = value


def user_frames() -> list[FrameType]:
    """Return the frames of the user's functions that are running now, from the training function inwards."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        is_training_function = frame.f_back.f_globals.get("__name__") == "scaffold.runs.job"
        module = str(frame.f_globals.get("__name__"))
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_function and not is_library_core(module) and (is_training_function or is_user_code(module)):
            frames.append(frame)
        if is_training_function:
            break
        frame = frame.f_back
    return frames[::-1]


def _is_the_loop(value: Any, depth_left: int = 6) -> bool:
    """Return whether a value is the iterator of `run.steps()`, or one around it such as `enumerate`'s."""
    if inspect.isgenerator(value):
        return value.gi_running
    if not isinstance(value, Iterator | tuple) or not depth_left:
        return False
    return any(_is_the_loop(inner, depth_left - 1) for inner in gc.get_referents(value))


def _read(frame: FrameType) -> dict[str, Any]:
    variables = dict(frame.f_locals)
    if sys.version_info < (3, 13):  # The frame keeps this copy, which would hold on to a batch until the next save.
        frame.f_locals.clear()
    return variables


def _write(frame: FrameType, variables: dict[str, Any]) -> None:
    frame.f_locals.update(variables)
    if sys.version_info < (3, 13):  # `f_locals` is only a copy there. Debuggers write it back in this way.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
