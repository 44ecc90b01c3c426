"""Handles results that have one entry for each sample, as columns by name, and writes them as CSV or for torch."""

import csv
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scaffold.base.formats import escape_formula
from scaffold.errors import Mistake, comma_list
from scaffold.files import replacing
from scaffold.nested import map_leaves

Column = Tensor | list[Any]
Columns = dict[str, Column]  # for some consecutive samples
BARE = "prediction"  # the name of the column, if `predict` returns a single tensor
CHUNK_ROWS = 1024


def as_columns(value: Any, rows: int | None, name: str = BARE) -> Columns:
    """Convert a tensor, a list, or a dict or a tuple of them. `rows` is the length that each must have, if known."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, tuple):
        numbered = [f"{name}_{index}" for index in range(len(value))]
        value = dict(zip(getattr(value, "_fields", numbered), value, strict=True))
    columns = {}
    for key, given in (value if isinstance(value, Mapping) else {name: value}).items():
        column = map_leaves(_plain, list(given) if isinstance(given, tuple) else given)
        has_entries = isinstance(column, list) or (isinstance(column, Tensor) and column.ndim > 0)
        length = len(column) if has_entries else None
        rows = length if rows is None else rows
        if length is None or length != rows:
            has = f"is a single {type(given).__name__}" if length is None else f"has {length} entries"
            raise Mistake(f"The column {key!r} {has}, but needs one entry for each of the {rows or 'several'} samples.")
        columns[str(key)] = column
    if not columns:
        raise Mistake("There is no column to write.")
    return columns


def count_rows(columns: Columns) -> int:
    """Return the number of samples."""
    return len(next(iter(columns.values())))


def joined(chunks: list[Columns]) -> Columns:
    """Concatenate chunks. Tensors whose rows differ in shape, as after padding, become a list of rows."""
    if any(chunk.keys() != chunks[0].keys() for chunk in chunks):
        raise Mistake(f"The predictions must always have the same columns, such as {comma_list(chunks[0])}.")
    result: Columns = {}
    for name in chunks[0]:
        parts: list[Any] = [chunk[name] for chunk in chunks]
        if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
            result[name] = torch.cat(parts)
        else:
            result[name] = [row for part in parts for row in part]
    return result


def in_even_chunks(chunks: Iterable[Columns]) -> Iterator[Columns]:
    """Yield the same samples, `CHUNK_ROWS` at a time."""
    waiting: list[Columns] = []
    rows = 0
    for chunk in chunks:
        waiting.append(chunk)
        rows += count_rows(chunk)
        while rows >= CHUNK_ROWS:
            whole = joined(waiting)
            yield {name: column[:CHUNK_ROWS] for name, column in whole.items()}
            waiting = [{name: column[CHUNK_ROWS:] for name, column in whole.items()}]
            rows -= CHUNK_ROWS
    if rows:
        yield joined(waiting)


def write_columns(chunks: Iterable[Columns], path: Path) -> None:
    """Write a CSV file chunk by chunk, or else one torch file. After an error, the path is as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        if path.suffix.lower() == ".csv":
            _write_csv(chunks, temporary)
            return
        whole = joined(list(chunks))
        with temporary.open("wb") as file:
            torch.save(whole[BARE] if list(whole) == [BARE] else whole, file)


def _write_csv(chunks: Iterable[Columns], path: Path) -> None:
    header: list[str] = []
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for chunk in chunks:
            cells = [pair for name, column in chunk.items() for pair in _cells(name, column)]
            names = [name for name, _ in cells]
            if not header:
                header = names
                writer.writerow(map(escape_formula, header))
            if names != header:
                raise Mistake("The predictions change their columns or their shape. Return such rows as a list.")
            writer.writerows(zip(*(column for _, column in cells), strict=True))


def _cells(name: str, column: Column) -> Iterator[tuple[str, Any]]:
    """Yield the CSV columns of one column. A tensor with several numbers for each sample has one for each."""
    if isinstance(column, list):
        yield name, [_cell(entry) for entry in column]
        return
    if column.is_floating_point() and column.element_size() < 4:  # NumPy has no bfloat16.
        column = column.float()
    table = column.reshape(len(column), math.prod(column.shape[1:])).numpy().T
    for index, numbers in enumerate(table):
        yield name if len(table) == 1 else f"{name}_{index}", map(str, numbers)


def _cell(entry: Any) -> Any:
    entry = map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, Tensor) else leaf, entry)
    if isinstance(entry, list | tuple | dict):
        return json.dumps(entry, ensure_ascii=False, default=str)
    return escape_formula(entry)


def _plain(leaf: Any) -> Any:
    """Copy a tensor to the CPU, and replace NumPy's types, which `torch.load` rejects."""
    if isinstance(leaf, np.generic) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biufc"):
        return leaf.tolist()
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy())
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", copy=True)
    return leaf
