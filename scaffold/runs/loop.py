"""What a run knows of the user's loop, which it sees only through the calls that the loop makes."""

from dataclasses import dataclass, field
from pathlib import Path

from scaffold.training import Batch, Step


@dataclass
class Iteration:
    """One pass through the body of the loop."""

    step: Step
    batch: Batch
    reported_splits: list[str] = field(default_factory=list)


class LoopWatcher:
    """Follows the iterations, to tell whether the loop was left early and whether an evaluation may be cut short."""

    def __init__(self, eval_every: int | None) -> None:
        self.eval_every = eval_every
        self.current: Iteration | None = None
        self.was_left = False  # by `break` or `return`
        self._only_validates: bool | None = None  # None until the loop has reported anything

    def end_iteration(self) -> None:
        """The body has run to its end."""
        if self.current and self.current.reported_splits and self._only_validates is not False:
            self._only_validates = self.current.reported_splits == ["val"] and self.current.step.due(self.eval_every)
        self.current = None

    def can_redo_evaluation(self) -> bool:
        """Whether a resume would make up for the rest of this iteration, if the evaluation in progress were cut.

        A resume redoes only the validation. So the loop must be seen to report that, once, and nothing else.
        """
        if self.current is None or self.current.reported_splits:
            return False
        return bool(self._only_validates) and self.current.step.due(self.eval_every)


def describe_early_end(folder: Path, step: int, last_step: int) -> str:
    """What to tell the user of a run whose loop was left with `break` or `return`."""
    return f"The loop was left early: it ended at step {step} of {last_step}. To go on, launch with resume={folder}"
