"""A short digest of the exact bits of any structure, to tell whether two are the same without keeping either."""

import hashlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.nested.tree import split

DEEPEST = 12  # levels of a structure; this also ends a cycle
ROW_WORDS = 511  # of 8 bytes. It is odd, so that flipping the top bit of every word changes a row's sum.
CACHED_ROWS = 128  # So many stay in a core's cache between their two sums.


def hash_of(value: Any) -> str:
    """16 hex digits. They do not depend on the process, the device or how a tensor is laid out in memory.

    Of a sharded tensor, only this rank's part counts.
    """
    hasher = hashlib.blake2b(digest_size=8)
    for piece in _pieces(value, DEEPEST):
        hasher.update(piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece)
    return hasher.hexdigest()


def _pieces(value: Any, levels: int) -> Iterator[str | bytes]:
    if isinstance(value, Tensor):
        yield from _tensor_pieces(value.detach())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}"
        yield value.tobytes()
    elif value is None or isinstance(value, int | float | complex | str | bytes | range | torch.Size):
        yield f"{value!r},"
    elif levels == 0:
        yield type(value).__name__
    elif isinstance(value, set | frozenset):  # Their order differs from process to process.
        yield from sorted(map(hash_of, value))
    else:
        yield f"{type(value).__name__}("
        for key, child in _children(value):
            yield from _pieces(key, levels - 1)
            yield from _pieces(child, levels - 1)
        yield ")"


def _children(value: Any) -> Any:
    if isinstance(value, deque | np.ndarray):
        return enumerate(value.flat if isinstance(value, np.ndarray) else value)
    if node := split(value):
        return node.children.items()
    if callable(value):
        return ()
    try:  # What pickle would take of it: the arguments that rebuild it, and its state.
        return enumerate(value.__reduce_ex__(4)[1:3])
    except Exception:  # An object may refuse in any way, and then only its type counts.
        return ()


def _tensor_pieces(tensor: Tensor) -> Iterator[str | bytes]:
    yield f"{tensor.dtype}"
    if isinstance(tensor, DTensor):
        yield from _tensor_pieces(tensor.to_local())
    elif tensor.is_nested:
        yield from map(hash_of, tensor.unbind())
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        yield hash_of([tensor.shape, entries.indices(), entries.values()])
    elif tensor.is_quantized:
        yield hash_of(tensor.dequantize())
    elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_meta:  # It has plain bytes.
        yield f"{tuple(tensor.shape)}"
        yield _checksums(tensor.as_subclass(Tensor).resolve_conj().resolve_neg())


def _checksums(tensor: Tensor) -> bytes:
    """The sums of the rows and of the columns of a tensor's bytes, and the bytes left over.

    Sums run on the tensor's device at the speed of its memory. Hashing every byte would take 20 times as long.
    """
    flat = tensor.reshape(-1)
    if flat.stride() != (1,) or flat.storage_offset():  # A view as wider words needs packed and aligned memory.
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    in_rows = len(data) - len(data) % (8 * ROW_WORDS)
    if in_rows:
        words = data[:in_rows].view(torch.int64).view(-1, ROW_WORDS)
        data = torch.cat([_sums_of(words).view(torch.uint8), data[in_rows:]])
    return data.cpu().numpy().tobytes()


def _sums_of(words: Tensor) -> Tensor:
    if not words.is_cpu:
        return torch.cat([words.sum(0), words.sum(1)])
    # NumPy, because torch's threads would keep waiting for each other while a save is being written beside them.
    blocks = np.split(words.numpy(), range(CACHED_ROWS, len(words), CACHED_ROWS))
    columns, rows = zip(*((block.sum(0), block.sum(1)) for block in blocks), strict=True)
    return torch.from_numpy(np.concatenate([np.sum(columns, 0), *rows]))
