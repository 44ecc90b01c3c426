"""Combines the predictions of several runs, for `scaffold predict --combine`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from scaffold.commands.columns import Column, Columns, count_rows, in_even_chunks
from scaffold.errors import Mistake, comma_list

Predictions = dict[str, Iterable[Columns]]  # by the run's address


def mean_of(runs: Predictions) -> Iterator[Columns]:
    """Yield the mean of each floating-point column. Any other column, and one named `id`, must agree."""
    names = list(runs)
    rows_before = 0
    for chunks in itertools.zip_longest(*map(in_even_chunks, runs.values())):
        first = chunks[0]
        for name, chunk in zip(names, chunks, strict=True):
            if first is None or chunk is None or count_rows(chunk) != count_rows(first):
                raise Mistake(
                    f"The runs {comma_list(names)} have different numbers of samples, so they have no mean. "
                    "For out-of-fold predictions, use --combine stack."
                )
            if chunk.keys() != first.keys():
                raise Mistake(f"{name} predicts {comma_list(chunk)}, but {names[0]} predicts {comma_list(first)}.")
        mean: Columns = {}
        for key, column in first.items():
            columns = [chunk[key] for chunk in chunks]
            if _is_averaged(key, column):
                mean[key] = _mean(key, columns)
            else:
                _check_agree(key, dict(zip(names, columns, strict=True)), rows_before)
                mean[key] = column
        rows_before += count_rows(first)
        yield mean


def stack_of(runs: Predictions) -> Iterator[Columns]:
    """Yield the runs' predictions one after the other. No id may be in two of them."""
    run_by_id: dict[str, str] = {}
    for name, chunks in runs.items():
        for chunk in chunks:
            key = _id_column(chunk)
            for sample_id in map(repr, _entries(chunk[key])):
                if run_by_id.setdefault(sample_id, name) != name:
                    raise Mistake(
                        f"The folds overlap: {key} {sample_id} is in both {run_by_id[sample_id]} and {name}. Stack one "
                        "run for each fold, on the split that it has held out, or use --combine mean."
                    )
            yield chunk


def _id_column(chunk: Columns) -> str:
    for key in (*(key for key in chunk if key.lower() == "id"), next(iter(chunk))):
        if not _is_averaged(key, chunk[key]):
            return key
    raise Mistake('--combine stack checks that the folds do not overlap, so `predict` must return a column "id".')


def _is_averaged(key: str, column: Column) -> bool:
    first = column if isinstance(column, Tensor) else column[0]
    is_float = first.is_floating_point() if isinstance(first, Tensor) else isinstance(first, float)
    return is_float and key.lower() != "id"


def _mean(key: str, columns: list[Any]) -> Any:
    if all(isinstance(column, float) for column in columns):
        return sum(columns) / len(columns)
    if any(isinstance(column, list) for column in columns):
        return [_mean(key, list(entries)) for entries in zip(*columns, strict=True)]
    if len({column.shape for column in columns}) > 1:
        raise Mistake(f"The column {key!r} has another shape in each run, so it has no mean.")
    return torch.stack([column.double() for column in columns]).mean(0).to(columns[0].dtype)


def _check_agree(key: str, columns: dict[str, Column], rows_before: int) -> None:
    (first_name, first), *others = ((name, _entries(column)) for name, column in columns.items())
    for name, entries in others:
        for row, (ours, theirs) in enumerate(zip(first, entries, strict=True), rows_before):
            if ours != theirs:
                raise Mistake(
                    f"The column {key!r} disagrees in row {row}: {first_name} has {ours!r}, and {name} has {theirs!r}. "
                    "Only floats are averaged, so have `predict` return probabilities instead of classes. "
                    "If that column is an id, the runs do not have the same samples in the same order."
                )


def _entries(column: Column) -> list[Any]:
    if isinstance(column, Tensor):
        return column.tolist()
    return [entry.tolist() if isinstance(entry, Tensor) else entry for entry in column]
