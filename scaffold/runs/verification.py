"""Checking each resume: the step after a checkpoint leaves its fingerprint there, and a resume redoes that step."""

import logging
from contextlib import suppress
from typing import Any

import torch

from scaffold.checkpoint.manager import CheckpointManager
from scaffold.config.schema import alters_steps
from scaffold.distributed import main_only
from scaffold.errors import Mistake, listed
from scaffold.files import strict_json, write_text
from scaffold.formats import read_record
from scaffold.patterns import matches_any
from scaffold.runs.fingerprint import RESULTS
from scaffold.runs.recorder import RunRecorder

log = logging.getLogger(__name__)
NEXT_STEP = "next_step.json"  # It is written after its checkpoint has been committed, so the manifest leaves it out.

# These keys are FREE to change, but a step may then round differently.
LAYOUT_KEYS = tuple(f"distributed.{name}" for name in ("strategy", "blocks", "activation_checkpointing", "shard_size"))
BATCH_KEYS = ("data", "batch.micro")  # A change of these may alter its batch too.

BUFFERS_DIFFER = (
    "Step %d was redone with the same weights, but the buffers differ. Buffers, such as BatchNorm's running "
    "statistics, follow rank 0's micro-batches, so they and all that reads them, such as the scores, depend on the "
    "number of processes."
)


@main_only
class ResumeVerifier:
    """Stores and compares the fingerprints. On ranks other than 0, its methods do nothing."""

    def __init__(
        self, checkpoints: CheckpointManager, recorder: RunRecorder, determinism: str, device: torch.device
    ) -> None:
        self.checkpoints = checkpoints
        self.recorder = recorder
        self.determinism = determinism
        self.device = device
        self.restored_step = 0
        self.ranks_differ = False

    def expect(self, restored_step: int, ranks_differ: bool) -> None:
        """Note that a checkpoint was restored, and whether its state differed between the ranks."""
        self.restored_step = restored_step
        self.ranks_differ = ranks_differ

    def take(self, step: int, fingerprint: dict[str, Any]) -> None:
        """Given the fingerprint of a step that follows a checkpoint, compare it with the known one or store it."""
        known = self._known_fingerprint() if step - 1 == self.restored_step else None
        if known is not None:
            self.recorder.update_launch(verified=self._compare(step, known, fingerprint))
            return
        text = strict_json(fingerprint | {"launch": self.recorder.launch_number}, indent=1) + "\n"
        self.checkpoints.writer.run_after_save(lambda: self._store(step - 1, text))

    def _store(self, saved_step: int, text: str) -> None:
        with suppress(OSError):  # The save has failed, and says so itself. A run never ends for a fingerprint.
            write_text(self.checkpoints.directory.path(saved_step) / NEXT_STEP, text)

    def _known_fingerprint(self) -> dict[str, Any] | None:
        with suppress(Mistake, OSError):
            known = read_record(self.checkpoints.directory.path(self.restored_step) / NEXT_STEP)
            is_whole = isinstance(known.get("batch"), dict) and known.keys() >= set(RESULTS)
            if is_whole and known.get("launch") in range(1, self.recorder.launch_number):
                return known
        return None

    def _compare(self, step: int, known: dict[str, Any], redone: dict[str, Any]) -> bool | None:
        """True if the step is the same, False if it breaks a promise, and None if it was allowed to differ."""
        differing = [part for part in ("batch", *RESULTS) if known[part] != redone[part]]
        if not set(differing) & set(RESULTS):  # A batch may carry something that no step reads, such as a timing.
            log.info("Verified: step %d was redone with the same result, so the run continues bit for bit.", step)
            return True
        promised, reasons = self._promised_parts(known, redone)
        broken = [part for part in differing if part in promised]
        if not broken and "weights" in promised:
            if "buffers" in differing:
                log.warning(BUFFERS_DIFFER, step)
            else:
                log.info("Verified: step %d was redone with the same weights, so they continue bit for bit.", step)
            return True
        if not broken:
            same_batch = "has the same batch as before, but " if "batch" not in differing else ""
            log.info("Step %d %sis not expected to repeat its result, given %s.", step, same_batch, listed(reasons))
            return None
        if "batch" in broken:
            finding = "its data differs: the batch is not the one that it had before"
            suspect = "the data's files, or state in the dataset"
        else:
            finding = f"its batch is the same, but its computation differs, in the {listed(broken)}"
            suspect = "state that is not saved"
            if self.device.type == "mps":
                suspect = f"a kernel that does not repeat, of which torch does not always warn on MPS, or {suspect}"
        drift = "; ".join(self.recorder.drift_since(known["launch"]))
        cause = f"Changed since then: {drift}." if drift else f"Nothing recorded has changed, so suspect {suspect}."
        advice = "`scaffold check` tests an experiment for such faults."
        log.warning(
            "The run does not continue bit for bit. Step %d was redone, and %s. %s %s", step, finding, cause, advice
        )
        return False

    def _promised_parts(self, known: dict[str, Any], redone: dict[str, Any]) -> tuple[set[str], list[str]]:
        """The parts of the fingerprint that must be as before, and the reasons why the others need not be."""
        changed_keys = self.recorder.changed_keys_since(known["launch"])
        altering = [key for key in changed_keys if alters_steps(key) or key in LAYOUT_KEYS]
        reasons = [f"the change of {key}" for key in altering]
        if self.determinism == "fast":
            reasons.append("determinism=fast")
        processes_changed = self.recorder.processes_changed_since(known["launch"])
        if processes_changed and (self.determinism != "exact" or self.ranks_differ):
            reasons.append("the other number of processes")
        if known["batch"].keys() != redone["batch"].keys():  # Random draws follow the micro-batches.
            return set(), reasons or ["the other micro-batches"]
        if any(matches_any(key, BATCH_KEYS) for key in altering):
            return set(), reasons
        if reasons:
            return {"batch"}, reasons
        # Each rank sums its own losses, and BatchNorm's statistics follow rank 0's micro-batches.
        return ({"batch", "weights"} if processes_changed else {"batch", *RESULTS}), reasons
