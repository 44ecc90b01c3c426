"""Decides whether a run may continue with code that has been edited since its last launch.

Under `code=auto`, the step that the resume redoes decides (`resume.py`). Until then the launch writes nothing, so a run
that must not continue is left exactly as it was.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from scaffold.base.findings import Finding
from scaffold.checks.base import Check
from scaffold.config.schema import ROUNDING_KEYS, affects_training
from scaffold.distributed.collectives import broadcast_object
from scaffold.errors import Mistake, comma_list
from scaffold.folder.status import Launch
from scaffold.records.recorder import Recorder
from scaffold.records.sources import imported_files
from scaffold.state.changes import Lost

log = logging.getLogger(__name__)
REMEDIES = (
    "Add code=recorded to continue with the run's own code, or code=current to continue with the edit. "
    "Or choose another name."
)


class EditRefused(Mistake):
    """The code has been edited, and the user must say which version the run continues with."""


class EditCheck(Check):
    """Holds the verdict on an edit. Every rank must make the same calls.

    `launch` is this launch's entry, and `mode` is the config's `code`. `begin` makes the launch start writing.
    """

    def __init__(self, launch: Launch, mode: str | None, recorder: Recorder, begin: Callable[[], None]) -> None:
        self.is_pending = bool(launch.edited and launch.step)
        self._launch = launch
        self._mode = mode
        self._recorder = recorder
        self._begin = begin
        parent = recorder.status.parent
        starts_branch = parent is not None and len(recorder.history.earlier) == parent.launches
        self._is_meant = mode == "current" or starts_branch  # A branch has a new name.

    def accept(self) -> None:
        """Let the launch go on, since the redone step has given the same result."""
        if self.is_pending:
            log.info("%s changed, but the redone step is the same, so the run continues.", self._files())
            self._stop_pending()

    def judge_unproven(self, reason: str) -> None:
        """Decide on an edit when no step can show whether it matters. `reason` says why none can."""
        if not self.is_pending:
            return
        if not self._may_be_users_edit():
            self._stop_pending()
        elif self._is_meant or any(map(_may_explain_edit, self._recorder.history.changes)):
            self._go_on_changed()
        else:
            raise self.refusal(f"{reason}, so nothing shows whether the result is the same")

    def judge_difference(self, difference: str) -> bool:
        """Decide on an edit that has changed the run. Return whether the edit accounts for the difference."""
        if not self.is_pending:
            return False
        if self._launch.has_other_machine and not broadcast_object(self._edited_in_use()):
            self._stop_pending()
            return False
        if not self._is_meant:
            raise self.refusal(difference)
        self._go_on_changed()
        return True

    def judge_misfits(self, misfits: Lost) -> bool:
        """Decide on saved state that could not be restored. Return whether the run goes on without it."""
        if not misfits or not self.is_pending or not self._may_be_users_edit():
            return False
        name, reason = next(iter(misfits.items()))
        problem = f"the saved state no longer fits {comma_list(misfits)} ({name}: {reason})"
        if self._mode != "current":
            raise self.refusal(problem)
        log.warning("With code=current, the run goes on although %s.", problem)
        self._go_on_changed()
        return True

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Name the edit in a Mistake of the block, which restores the checkpoint."""
        try:
            yield
        except Mistake as error:
            if not self.is_pending or self._mode == "current" or self._launch.is_upgrade or not self._edited_in_use():
                raise
            raise self.refusal(f"the checkpoint no longer fits: {str(error).rstrip('.')}") from error

    def refusal(self, problem: str) -> EditRefused:
        """Return the error for an edit that has this consequence."""
        remedies = REMEDIES
        if self._mode == "recorded":
            remedies = (
                f"Undo the change, or use code=current. A job of a sweep can also continue alone, with "
                f"resume={self._recorder.folder.path} code=recorded."
            )
        other_drift = [line for line in self._launch.drift if not line.startswith("code:")]
        if other_drift:
            remedies = f"Also changed: {'; '.join(other_drift)}. {remedies}"
        return EditRefused(f"{self._files()} changed since the run's last launch, and {problem}. {remedies}")

    def before_save(self, step: int) -> Iterable[Finding]:
        self.judge_unproven("the run must save before it reaches a known step")
        return ()

    def at_end(self) -> Iterable[Finding]:
        self.judge_unproven("there is no known step to redo")
        return ()

    def _may_be_users_edit(self) -> bool:
        """Taking a new release changes many files, so then only a step that differs counts."""
        return not self._launch.is_upgrade and bool(broadcast_object(self._edited_in_use()))

    def _go_on_changed(self) -> None:
        files = self._edited_in_use() or self._launch.edited
        log.info("%s changed, and the run continues with the edit. Tables set it apart.", comma_list(files))
        self._stop_pending()
        self._recorder.record_verification(Launch(edited=files))

    def _stop_pending(self) -> None:
        self.is_pending = False
        self._begin()

    def _files(self) -> str:
        return comma_list(self._edited_in_use() or self._launch.edited)

    def _edited_in_use(self) -> list[str]:
        """Return the edited files that this launch has imported. A config file shows its effect in the config."""
        pin = self._recorder.pin
        imported = {pin.name_of(path) for path in imported_files()}
        return [name for name in self._launch.edited if name in imported]


def _may_explain_edit(key: str) -> bool:
    """Return whether a change of this key may need new code. A longer run, or another device, does not."""
    return affects_training(key) and key not in ("steps", "epochs", *ROUNDING_KEYS)
