"""Describes the splits, to tell whether all ranks and all launches of a run have the same samples in each.

Otherwise a model is scored on samples that it was trained on. The usual cause is a split that depends on the order of
a set or of a folder's files. A split is described by its length and by a summary of a few samples.
"""

from typing import Any

from scaffold.base.findings import Finding
from scaffold.building.data import Data
from scaffold.errors import comma_list
from scaffold.loading.summaries import differing_fields

Splits = dict[str, dict[str, Any]]  # the "length" and the "samples" of each split, by a name such as `data.val`
REMEDY = "Sort what comes from a set or a folder before you split it, and seed any shuffle."


def describe_splits(data: Data) -> Splits:
    """Describe each split that has indices. Call it before anything has changed the datasets."""
    splits = {}
    for name, batches in data.by_name().items():
        loader = getattr(getattr(batches, "source", batches), "loader", None)
        if loader is not None and batches.dataset is not None:
            splits[name] = {"length": len(batches.dataset), "samples": loader.summarize_samples()}
    return splits


def changed_splits(stored: Splits, own: Splits, data: Data) -> list[str]:
    """Return the names of the splits in `own`, the description of `data`, that differ from those in `stored`."""
    if not any(_differences(stored[name], own[name]) for name in stored.keys() & own.keys()):
        return []
    again = describe_splits(data)  # A sample may carry something that differs every time, such as a timestamp.
    changed = []
    for name in own:
        if name in stored and _differences(stored[name], own[name]) - _differences(again[name], own[name]):
            changed.append(name)
    return changed


def data_changed(names: list[str], step: int) -> Finding:
    """Return the finding for splits that differ from those of a checkpoint, although the config is the same."""
    verb = "has" if len(names) == 1 else "have"
    return Finding(
        "data_changed",
        f"{comma_list(names)} {verb} other samples than when step {step} was saved, although the config's `data` is "
        "the same. Put the data's files back. If they have not changed, the splits differ in each launch. "
        f"{REMEDY}",
    )


def _differences(first: dict[str, Any], second: dict[str, Any]) -> set[Any]:
    """Return "length" if that differs, and otherwise the position of each differing field, in any of the samples."""
    if first["length"] != second["length"]:
        return {"length"}
    return set().union(*map(differing_fields, first["samples"], second["samples"]))
