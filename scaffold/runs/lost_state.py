"""Stops a resume that has lost some of its state, unless the first step shows that the state was not needed."""

from collections.abc import Iterable, Iterator
from typing import Any

from scaffold.base.findings import Finding
from scaffold.checks.base import Check
from scaffold.checks.resume import ResumeCheck, remedy_for
from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import comma_list
from scaffold.folder.status import Launch
from scaffold.runs.script_state import ScriptState
from scaffold.state.snapshot import entry_at
from scaffold.training import Batch


class LostStateCheck(Check):
    """A lost value is not needed if each step assigns a new one, and the first gives the same result as before.

    Two steps must assign one, because a step may create a value only if it is missing.
    """

    def __init__(self, resume: ResumeCheck, script: ScriptState) -> None:
        self.resume = resume
        self.script = script
        self._lost = resume.restored.lost
        self._values: dict[str, Any] = {}  # at the lost names, before the latest step

    def before_first_step(self, batch: Batch) -> Iterable[Finding]:
        not_saved = self.resume.recorder.status.not_saved
        misfits = {name: reason for name, reason in self._lost.items() if name not in not_saved}
        if self.resume.edit.judge_misfits(misfits):
            self.resume.protect(f"A launch that continued from here had lost {comma_list(misfits)}.")
            self.resume.recorder.record_verification(Launch(lost=sorted(misfits)))
            for name in misfits:
                del self._lost[name]
        self._not_replaced()
        return ()

    def after_first_step(self, batch: Batch) -> Iterable[Finding]:
        needed = self._not_replaced() if self.resume.has_matched else list(self._lost)
        lost_hooks = self.script.lost_hooks()
        self._lost = self._lost | lost_hooks
        if not self._lost:
            return ()
        self.resume.protect(f"A launch that continued from here had lost {comma_list(self._lost)}.")
        return self._judge([*needed, *lost_hooks])

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        if self._values and batch.step == self.resume.restored.step + 3:
            return self._judge(self._not_replaced())
        return ()

    def _judge(self, needed: list[str]) -> Iterator[Finding]:
        self.resume.recorder.record_verification(Launch(verified=False if needed else None, lost=sorted(self._lost)))
        if needed:
            self._values = {}
            yield Finding(
                "state_lost",
                f"The resume has lost {comma_list(needed)}, so it would not give the result of a run that never "
                f"stopped: {self._lost[needed[0]]}. {remedy_for(needed[0])}".rstrip(),
            )

    def _not_replaced(self) -> list[str]:
        """Return the lost names at which no rank has got a new value since the last call."""
        if not self._lost:
            return []
        before, self._values = self._values, {name: self._value_of(name) for name in self._lost}
        replaced = {name for name, value in before.items() if self._values[name] is not value}
        return sorted(self._lost.keys() - set().union(*all_gather_object(replaced)))

    def _value_of(self, name: str) -> Any:
        if name.startswith("task."):
            return entry_at(self.resume.task, name.removeprefix("task.")).value
        return self.script.value_of(name)
