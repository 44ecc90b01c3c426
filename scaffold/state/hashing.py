"""Hashes any structure, to tell whether two are bitwise identical without keeping either."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.nested.tree import split
from scaffold.nested.wrappers import is_wrapper, plain_tensors

MAX_DEPTH = 12  # Deeper values count only by their type. This also ends cycles.
WORD_BYTES = 8
WORDS_PER_ROW = 511  # This is odd, so that flipping the top bit of every word changes a row's sum.
ROWS_PER_BLOCK = 128  # A block stays in a core's cache between summing its columns and summing its rows.


def hash_of(value: Any, quick: bool = False) -> str:
    """Return a hash of 16 hex digits, which does not depend on the process, the device or a tensor's memory layout.

    For a sharded tensor, only this rank's shard is hashed.

    `quick` reads a tensor once instead of twice, and gives another hash. It still notices any one changed number, and
    misses only changes that cancel out exactly at a distance of a multiple of 4,088 bytes.
    """
    hasher = hashlib.blake2b(digest_size=8)
    for chunk in _chunks(value, MAX_DEPTH, quick):
        if isinstance(chunk, str):
            chunk = chunk.encode(errors="backslashreplace")
        hasher.update(chunk)
    return hasher.hexdigest()


def _chunks(value: Any, depth_left: int, quick: bool) -> Iterator[str | bytes]:
    """Yield the text and bytes that go into a value's hash."""
    if isinstance(value, Tensor):
        yield from _tensor_chunks(value.detach(), quick)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}"
        yield value.tobytes()
    elif value is None or isinstance(value, int | float | complex | str | bytes | range | torch.Size):
        yield f"{value!r},"
    elif depth_left == 0:
        yield type(value).__name__
    elif isinstance(value, set | frozenset):  # The order of a set differs between processes.
        yield from sorted(map(hash_of, value))
    else:
        yield f"{type(value).__name__}("
        for key, child in _children(value):
            yield from _chunks(key, depth_left - 1, quick)
            yield from _chunks(child, depth_left - 1, quick)
        yield ")"


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, np.ndarray):
        return enumerate(value.flat)
    if isinstance(value, deque):
        return enumerate(value)
    container = split(value)
    if container:
        return container.children.items()
    if callable(value):
        return ()
    try:
        arguments_and_state = value.__reduce_ex__(4)[1:3]  # This is what pickle would store.
    except Exception:  # An object that cannot be pickled may raise anything. Then only its type is hashed.
        return ()
    return enumerate(arguments_and_state)


def _tensor_chunks(tensor: Tensor, quick: bool) -> Iterator[str | bytes]:
    yield f"{tensor.dtype}"
    if isinstance(tensor, DTensor):
        yield from _tensor_chunks(tensor.to_local(), quick)
    elif is_wrapper(tensor):
        yield f"{tuple(tensor.shape)}"
        yield from map(hash_of, plain_tensors(tensor))
    elif tensor.is_nested:
        yield from map(hash_of, tensor.unbind())
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        yield hash_of([tensor.shape, entries.indices(), entries.values()])
    elif tensor.is_quantized:
        yield hash_of(tensor.dequantize())
    elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_meta:  # It has plain bytes.
        yield f"{tuple(tensor.shape)}"
        yield _checksums(tensor.as_subclass(Tensor).resolve_conj().resolve_neg(), quick)


def _checksums(tensor: Tensor, quick: bool) -> bytes:
    """View a tensor's bytes as a matrix, and return its column sums, its row sums and the bytes that are left over.

    The sums run on the tensor's device at the speed of its memory. Hashing every byte would take 20 times as long.
    """
    flat = tensor.reshape(-1)
    if flat.stride() != (1,) or flat.storage_offset():  # A view as int64 needs contiguous and aligned memory.
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    bytes_in_rows = len(data) - len(data) % (WORD_BYTES * WORDS_PER_ROW)
    if bytes_in_rows:
        words = data[:bytes_in_rows].view(torch.int64).view(-1, WORDS_PER_ROW)
        sums = _column_sums(words) if quick else _column_and_row_sums(words)
        data = torch.cat([sums.view(torch.uint8), data[bytes_in_rows:]])
    return data.cpu().numpy().tobytes()


def _column_sums(words: Tensor) -> Tensor:
    if words.is_cpu:  # torch's threads would keep waiting for each other while a checkpoint is being written.
        return torch.from_numpy(words.numpy().sum(0))
    return words.sum(0)


def _column_and_row_sums(words: Tensor) -> Tensor:
    if not words.is_cpu:
        return torch.cat([words.sum(0), words.sum(1)])
    matrix = words.numpy()
    column_sums = []
    row_sums = []
    for start in range(0, len(matrix), ROWS_PER_BLOCK):
        block = matrix[start : start + ROWS_PER_BLOCK]
        column_sums.append(block.sum(0))
        row_sums.append(block.sum(1))
    return torch.from_numpy(np.concatenate([np.sum(column_sums, 0), *row_sums]))
