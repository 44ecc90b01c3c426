"""Checks that a resumed run is bitwise identical to one that was never stopped.

A step's *fingerprint* is a set of hashes of its batch, loss, weights and buffers (`fingerprint.py`). The step after
each checkpoint adds its fingerprint to that checkpoint. A resume redoes that step, and compares the two fingerprints.
If the step does not update the weights, like most steps of a DQN, the first step that does overwrites the fingerprint.

A step that differs does not stop the run by itself, since GPU kernels can cause that. The run stops if the cause is
known: other data, state that was not restored, or an edit (`edits.py`). Its checkpoint is never pruned.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from scaffold.base.findings import Finding, allowed_so_far
from scaffold.base.formats import read_record
from scaffold.base.patterns import matches_any
from scaffold.checkpoint.checkpointer import Checkpointer
from scaffold.checkpoint.upgrade import FINGERPRINT_VERSION, incomparable_results
from scaffold.checks.base import Check
from scaffold.checks.edits import EditCheck
from scaffold.checks.fingerprint import RESULTS, hash_batch, take_fingerprint
from scaffold.config.schema import affects_training
from scaffold.distributed.collectives import all_reduce_max, broadcast_object, is_main
from scaffold.errors import Mistake, comma_list
from scaffold.files import strict_json
from scaffold.folder.checkpoints import KEEP, NEXT_STEP
from scaffold.folder.status import Launch
from scaffold.records.recorder import Recorder
from scaffold.state.changes import Lost
from scaffold.training import Batch, Task

log = logging.getLogger(__name__)
Fingerprint = dict[str, Any]

MAX_STEPS_TO_WAIT_FOR_UPDATE = 100
# Any launch may change these keys, but a step may then round differently.
LAYOUT_KEYS = (
    "distributed.strategy",
    "distributed.blocks",
    "distributed.activation_checkpointing",
    "distributed.shard_size",
)
BATCH_KEYS = ("data", "batch.size", "batch.stages", "batch.micro")  # A change of these may change the batch too.


@dataclass(frozen=True)
class Restored:
    """What a launch got from its checkpoint. The defaults describe a new run."""

    step: int = 0
    lost: Lost = field(default_factory=dict)  # why each object could not be restored, by its name
    suspects: list[str] = field(default_factory=list)  # what had changed and was not saved, but may be just a cache
    has_per_rank_state: bool = False


def remedy_for(lost_name: str) -> str:
    """Return a sentence that says how to have something saved."""
    if " " in lost_name:  # This is no value's path, and its reason has the remedy.
        return ""
    if not lost_name.startswith("task."):
        return "Keep such state on the task, or compute it from the step or the epoch."
    path = lost_name.removeprefix("task.")
    return (
        f'List "{path}" in the task\'s `pickled` to save it with pickle, or in `unsaved` if a resume can do without it.'
    )


class ResumeCheck(Check):
    """Leaves a fingerprint in each checkpoint, and compares the first step of a resume with the stored one."""

    def __init__(
        self,
        task: Task,
        restored: Restored,
        checkpointer: Checkpointer,
        recorder: Recorder,
        determinism: str,
        edit: EditCheck,
    ) -> None:
        self.task = task
        self.restored = restored
        self.checkpointer = checkpointer
        self.recorder = recorder
        self.determinism = determinism
        self.edit = edit
        self.has_matched = False  # whether the redone step has given the same result
        self._stored: Fingerprint = {}  # the restored checkpoint's fingerprint, if it has one
        self._restored_weights = ""
        if restored.step:
            self._stored = broadcast_object(self._read_stored_fingerprint() if is_main() else None)
        if self._stored:
            self._restored_weights = take_fingerprint(task, {}, {})["weights"]
        self._step_to_redo = self._stored.get("step", restored.step + 1) if self._stored else None
        self._checkpoint_to_fill: int | None = None  # a checkpoint that still needs the fingerprint of an update
        # These three are set while a step that may need a fingerprint is running.
        self._batch_hashes: dict[str, str] = {}
        self._optimizer_hook: RemovableHandle | None = None
        self._has_updated = False

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        previous = batch.step - 1
        if previous and previous == self.checkpointer.saved_step:
            has_fingerprint = self._stored and previous == self.restored.step
            if not has_fingerprint:
                self._checkpoint_to_fill = previous
        if self._checkpoint_to_fill is not None or batch.step == self._step_to_redo:
            self._batch_hashes = hash_batch(batch)
            self._has_updated = False
            self._optimizer_hook = register_optimizer_step_post_hook(self._note_update)
        return ()

    def after_step(self, batch: Batch, values: Mapping[str, Any]) -> Iterable[Finding]:
        if self._optimizer_hook is None:
            return ()
        self._optimizer_hook.remove()
        self._optimizer_hook = None
        if not self._stored:
            self.edit.judge_unproven("there is no known step to redo")
        step = batch.step
        checkpoint = self._checkpoint_to_fill
        [has_updated] = all_reduce_max(self._has_updated)
        should_store = checkpoint is not None and (has_updated or step == checkpoint + 1)
        if checkpoint is not None and (has_updated or step == checkpoint + MAX_STEPS_TO_WAIT_FOR_UPDATE):
            self._checkpoint_to_fill = None
        if not should_store and step != self._step_to_redo:
            return ()

        fingerprint = take_fingerprint(self.task, self._batch_hashes, values)
        if is_main() and checkpoint is not None and should_store:
            details = {"step": step, "launch": self.recorder.history.number, "version": FINGERPRINT_VERSION}
            self.checkpointer.add_file(checkpoint, NEXT_STEP, strict_json(fingerprint | details, indent=1) + "\n")
        if step == self._step_to_redo:
            return self._compare(step, fingerprint)
        return ()

    def protect(self, reason: str) -> None:
        """Keep the restored checkpoint from ever being pruned."""
        if is_main():
            self.checkpointer.add_file(self.restored.step, KEEP, reason + "\n")

    def _note_update(self, *_hook_arguments: Any) -> None:
        self._has_updated = True

    def _read_stored_fingerprint(self) -> Fingerprint:
        """Return the restored checkpoint's fingerprint, or {} if it is missing or damaged."""
        try:
            stored = read_record(self.recorder.folder.checkpoints.path(self.restored.step) / NEXT_STEP)
        except (Mistake, OSError):
            return {}
        is_complete = isinstance(stored.get("batch"), dict) and stored.keys() >= set(RESULTS)
        is_from_earlier_launch = stored.get("launch") in range(1, self.recorder.history.number)
        return stored if is_complete and is_from_earlier_launch else {}

    def _compare(self, step: int, redone: Fingerprint) -> Iterator[Finding]:
        """Record `verified`: True if the step is the same, False if it should be and is not, and otherwise None."""
        differing = [key for key in ("batch", *RESULTS) if self._stored[key] != redone[key]]
        must_match, reasons = self._what_must_match(redone)
        broken = [key for key in differing if key in must_match]
        # A batch may carry something that no step reads, such as a timing, so the results decide.
        results_match = set(differing).isdisjoint(RESULTS)
        self.has_matched = results_match or (not broken and "weights" in must_match)
        difference = f"its batch is the same, but its computation differs, in the {comma_list(broken)}"
        if "batch" in broken:
            difference = "its data differs: the batch is not the one that it had before"
        difference = f"step {step} was redone, and {difference}"

        is_from_edit = False
        if self.has_matched:
            self.edit.accept()
        elif broken:
            is_from_edit = self.edit.judge_difference(difference)
        else:
            self.edit.judge_unproven(f"step {step} cannot be compared, given {comma_list(reasons)}")

        if self.restored.lost:  # `LostStateCheck` decides.
            return
        if self.has_matched:
            self._record_match(step, differing, redone)
        elif not broken:
            same_batch = "" if "batch" in differing else "has the same batch as before, but "
            log.info("Step %d %sis not expected to repeat its result, given %s.", step, same_batch, comma_list(reasons))
            self.recorder.record_verification(Launch(verified=None))
        else:
            self.recorder.record_verification(Launch(verified=False))
            self.protect(f"Launch {self.recorder.history.number} continued from here, and step {step} differed.")
            if not is_from_edit:
                yield from self._judge_difference(difference, broken)

    def _record_match(self, step: int, differing: list[str], redone: Fingerprint) -> None:
        if redone["weights"] == self._restored_weights:
            log.info("Step %d was redone with the same result, but it updates no weights, so it proves little.", step)
            self.recorder.record_verification(Launch(verified=None))
        elif "buffers" in differing:
            self.recorder.record_verification(Launch(verified=True, buffers_differ=True))
            log.warning(
                "Step %d was redone with the same weights, but the buffers differ. Buffers, such as BatchNorm's "
                "running statistics, follow rank 0's micro-batches. So they, and the metrics that use them, depend on "
                "the number of processes.",
                step,
            )
        else:
            same = "weights and buffers" if "loss" in differing else "loss, weights and buffers"
            log.info("Verified: the saved state is restored, and step %d was redone with the same %s.", step, same)
            self.recorder.record_verification(Launch(verified=True))

    def _what_must_match(self, redone: Fingerprint) -> tuple[set[str], list[str]]:
        """Return the keys of the fingerprint that must be unchanged, and the reasons why the others may change."""
        history = self.recorder.history
        launch = self._stored["launch"]
        changed_keys = [
            key for key in history.changed_keys_since(launch) if affects_training(key) or key in LAYOUT_KEYS
        ]
        reasons = [f"the change of {key}" for key in changed_keys]
        if self.determinism == "fast":
            reasons.append("determinism=fast")
        processes_changed = history.processes_changed_since(launch)
        if processes_changed and (self.determinism != "exact" or self.restored.has_per_rank_state):
            reasons.append("the other number of processes")

        if self._stored["batch"].keys() != redone["batch"].keys():  # Each micro-batch has random numbers of its own.
            return set(), reasons or ["the other micro-batches"]
        if any(matches_any(key, BATCH_KEYS) for key in changed_keys):
            return set(), reasons
        if reasons:
            return {"batch"}, reasons
        must_match = {"batch", *RESULTS}
        if processes_changed:  # Each rank sums its own losses, and BatchNorm's statistics follow rank 0's samples.
            must_match = {"batch", "weights"}
        incomparable = incomparable_results(self._stored)
        return must_match - incomparable, ["that an earlier release took the fingerprint"]

    def _judge_difference(self, difference: str, broken: list[str]) -> Iterator[Finding]:
        """Yield a finding if the cause is known to be the data or lost state. Otherwise log a warning."""
        drift = broadcast_object(self.recorder.status.drift_since(self._stored["launch"]))
        sentences = [f"The resumed run is not bitwise identical. {difference[0].upper()}{difference[1:]}."]
        if drift:
            sentences.append(f"Changed since then: {'; '.join(drift)}.")

        suspects = self.restored.suspects
        if suspects:
            remedy = f"{comma_list(suspects, 4)} had changed, and was not saved. {remedy_for(suspects[0])}"
        elif "batch" in broken:
            remedy = "Put the data's files back, or make each sample depend only on its index and on random numbers."
        else:
            remedy = ""
        # Another machine or package, or an edit that the user has accepted, may explain any difference.
        # So may a finding that this launch has allowed, such as other data.
        if remedy and not drift and not set(allowed_so_far()) & {"data_changed", "state_lost"}:
            yield Finding("resume_differs", " ".join([*sentences, remedy]))
            return
        if not drift and not remedy:
            sentences.append("Nothing recorded has changed, so suspect a nondeterministic kernel, or unsaved state.")
        sentences.append(f"The checkpoint of step {self.restored.step} is kept. `scaffold check` looks for the cause.")
        log.warning("%s", " ".join(sentences))
