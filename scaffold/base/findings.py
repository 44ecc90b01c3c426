"""A *finding* is proof that a run would not give the result that its author expects. It stops the run, unless allowed.

Where a run does what the user's own plain loop would do, there is no finding, and at most a warning.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from scaffold.errors import Mistake

log = logging.getLogger(__name__)

# These are the names that the config key `allow` accepts. Stored configs hold them, so never rename one.
FINDINGS = {
    "batch_size_ignored": "The config gives the data a `batch_size` that differs from `batch.size`.",
    "monitor_mode": "`monitor.mode` would select the worst value of the metric.",
    "schedule_unit": "A scheduler's argument seems to be meant in epochs, but would count steps.",
    "secret_in_config": "The config holds a password or a token as plain text.",
    "unfinished_source": "`init_from` or `branch_from` names a run that has only been paused.",
    "clip_norm_ignored": "`clip_norm` is set, but cannot be applied.",
    "data_differs_between_ranks": "The ranks have built different datasets.",
    "data_not_repeatable": "An IterableDataset gives other samples each time that it is read.",
    "shards_overlap": "An IterableDataset gives two ranks some of the same samples.",
    "stale_workers": "The dataset has changed in a way that cannot reach the loader's workers.",
    "test_fails": "The test split cannot be evaluated.",
    "loss_depends_on_split": "The loss depends on how a batch is split into micro-batches and among the ranks.",
    "untrained": "A module of the task gets gradients, but no optimizer has it.",
    "own_optimizer": "An optimizer of your own trains the model, so the config's settings have no effect.",
    "optimizer_replaced": "The optimizer is replaced in mid-run by one that a resume cannot rebuild.",
    "manual_step": "Your own call of `optimizer.step()` bypasses a setting of the config.",
    "scheduler_stepped_twice": "Both your code and the library step the scheduler.",
    "replicas_differ": "The ranks' copies of the weights have drifted apart.",
    "rank_dependent_metric": "A metric covers only one rank's samples.",
    "shared_metric": "A validation adds to a torchmetric that holds training samples.",
    "changed_after_save": "The best step's weights change after `run.save()`.",
    "no_finite_score": "The monitored metric was never a finite number.",
    "data_changed": "A split has other samples than when the checkpoint was saved.",
    "state_lost": "A resume cannot restore some of the state.",
    "resume_differs": "A resume gives another result for a known step, because of other data or lost state.",
    "evaluation_not_redone": "A resume would skip a validation that a signal has interrupted.",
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
