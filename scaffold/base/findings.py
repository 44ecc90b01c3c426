"""A *finding* is proof that a run would not give the result that its author expects. It stops the run, unless allowed.

Where a run does what the user's own plain loop would do, there is no finding, and at most a warning.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from scaffold.errors import Mistake

log = logging.getLogger(__name__)


class FindingKind(NamedTuple):
    """What the manual says about a kind of finding. docs/generate.py writes its table from these."""

    cause: str
    remedy: str


# These are the names that the config key `allow` accepts. Stored configs hold them, so never rename one.
FINDINGS = {
    "batch_size_ignored": FindingKind(
        "The config gives the data a `batch_size` that differs from `batch.size`.",
        "Set `batch.size`, and write `data.batch_size=${batch.size}`.",
    ),
    "monitor_mode": FindingKind(
        "`monitor.mode` would select the worst value of the metric.",
        "Set the mode. One that you type on the command line is always obeyed.",
    ),
    "schedule_unit": FindingKind(
        "A scheduler's argument seems to be meant in epochs, but would count steps.",
        "Write `10ep` or `10steps`.",
    ),
    "secret_in_config": FindingKind(
        "The config holds a password or a token as plain text.",
        "Write `${oc.env:NAME}`.",
    ),
    "unfinished_source": FindingKind(
        "`init_from` or `branch_from` names a run that has only been paused.",
        "Finish that run, or name a checkpoint by its step.",
    ),
    "clip_norm_ignored": FindingKind(
        "`clip_norm` is set, but cannot be applied.",
        "Leave it null under LBFGS.",
    ),
    "data_differs_between_ranks": FindingKind(
        "The ranks have built different datasets.",
        "Sort what comes from a set or a folder before you split it.",
    ),
    "data_not_repeatable": FindingKind(
        "An IterableDataset gives other samples each time that it is read.",
        "Seed its shuffle, and not from the clock.",
    ),
    "shards_overlap": FindingKind(
        "An IterableDataset gives two ranks some of the same samples.",
        "Shuffle with an RNG that all ranks share.",
    ),
    "stale_workers": FindingKind(
        "The dataset has changed in a way that cannot reach the loader's workers.",
        "Assign a new value instead of editing an array, or use `set_epoch`.",
    ),
    "test_fails": FindingKind(
        "The test split cannot be evaluated.",
        "Give a dataset without labels another name.",
    ),
    "loss_depends_on_split": FindingKind(
        "The loss depends on how a batch is split into micro-batches and among the ranks.",
        "Return a value for each sample, or a `Mean`.",
    ),
    "untrained": FindingKind(
        "A module of the task gets gradients, but no optimizer has it.",
        "Put it in the model, give it a `Learner`, or freeze it.",
    ),
    "own_optimizer": FindingKind(
        "An optimizer of your own trains the model, so the config's settings have no effect.",
        "Use `task.learner.optimizer`.",
    ),
    "optimizer_replaced": FindingKind(
        "The optimizer is replaced in mid-run by one that a resume cannot rebuild.",
        "Create a `Learner` for each optimizer in the constructor.",
    ),
    "manual_step": FindingKind(
        "Your own call of `optimizer.step()` bypasses a setting of the config.",
        "Use `learner.update`, or a `GradScaler` of your own under fp16.",
    ),
    "scheduler_stepped_twice": FindingKind(
        "Both your code and the library step the scheduler.",
        "Remove your call of its `step`.",
    ),
    "replicas_differ": FindingKind(
        "The ranks' copies of the weights have drifted apart.",
        "Give each trained module a `Learner`, and make the same edits to the weights on all ranks.",
    ),
    "rank_dependent_metric": FindingKind(
        "A metric covers only one rank's samples.",
        'Return the samples under `"outputs"`.',
    ),
    "shared_metric": FindingKind(
        "A validation adds to a torchmetric that holds training samples.",
        "Use one metric for each.",
    ),
    "changed_after_save": FindingKind(
        "The best step's weights change after `run.save()`.",
        "Move that line above the validation.",
    ),
    "no_finite_score": FindingKind(
        "The monitored metric was never a finite number.",
        "Find the validation sample behind the NaN, with a `predict` method that returns each sample's loss.",
    ),
    "data_changed": FindingKind(
        "A split's length, or one of five of its samples, differs from when the checkpoint was saved.",
        "Put the files back, or make the split repeatable.",
    ),
    "state_lost": FindingKind(
        "A resume cannot restore some of the state.",
        "Keep that state on the task, or list it in the task's `pickled` or `unsaved`.",
    ),
    "resume_differs": FindingKind(
        "A resume gives another result for a known step, because of other data or lost state.",
        "Undo the change, or choose another name.",
    ),
    "evaluation_not_redone": FindingKind(
        "A resume would skip a validation that a signal has interrupted.",
        "Validate above the loop `if run.owes_evaluation`.",
    ),
}

_allowed: Collection[str] = ()
_occurred: list[str] = []


class Finding(NamedTuple):
    """One occurrence of a kind of problem."""

    name: str  # a key of `FINDINGS`
    message: str  # the cause and the remedy


class Refusal(Mistake):
    """Raised for a finding that the config does not allow."""


def report(finding: Finding) -> None:
    """Raise a `Refusal`, unless the finding is allowed. An allowed one is logged once in a launch."""
    assert finding.name in FINDINGS
    if not is_allowed(finding):
        names = ",".join([*_allowed, finding.name])
        raise Refusal(f"{finding.message} If you mean it, add 'allow=[{names}]'.")
    if finding.name not in _occurred:
        _occurred.append(finding.name)
        log.warning("Allowed as %s: %s", finding.name, finding.message)


def is_allowed(finding: Finding) -> bool:
    """Return whether `report` would let the run go on."""
    return finding.name in _allowed


def allowed_so_far() -> list[str]:
    """Return the names of the findings that have occurred and were allowed, within the current `allowing` block."""
    return list(_occurred)


@contextmanager
def allowing(names: Collection[str]) -> Iterator[None]:
    """Within the block, the findings with these names do not stop the run."""
    global _allowed, _occurred
    before = _allowed, _occurred
    _allowed, _occurred = list(names), []
    try:
        yield
    finally:
        _allowed, _occurred = before
