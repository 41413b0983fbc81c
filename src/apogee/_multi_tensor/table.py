"""The tables through which one launch reaches any number of tensors.

For n rows, a grid's table holds int64s: each row's first block and then the number of blocks (n + 1), the sizes (n),
each row's place in the lists (n), and a guide with the row of every 2^k-th block. Each column has its n addresses.
"""

from __future__ import annotations

import bisect
import itertools
import struct
from typing import Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.cache import BoundedCache
from apogee._runtime.streams import is_capturing, outside_capture, stream_handle

_GUIDE_ENTRIES = 4  # for each row, at most
_uploads: BoundedCache[Tensor] = BoundedCache(budget=4 * 2**20)  # in bytes
_captured: dict[tuple[object, ...], Tensor] = {}  # a graph may replay at any time, so these stay


def pack(values: Iterable[int]) -> bytes:
    numbers = tuple(values)
    return struct.pack(f"{len(numbers)}q", *numbers)


def unpack(packed: bytes) -> list[int]:
    return memoryview(packed).cast("q").tolist()


def upload(device: torch.device, packed: bytes, stream: int | None) -> Tensor:
    """Packed int64s on `device`, without waiting for it. `stream` is None during a capture.

    Uploads are found by their content and never overwritten, so queued work and captured graphs keep what they saw.
    """
    key = (device, stream, packed)
    found = _captured.get(key) if stream is None else _uploads.get(key)
    if found is not None:
        return found
    found = torch.frombuffer(bytearray(packed), dtype=torch.int64)
    if stream is None:
        with outside_capture(device):
            return _captured.setdefault(key, found.to(device))
    found = found.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else found.to(device)
    _uploads.put(key, found, cost=max(len(packed), 512))
    return found


def upload_stream(device: torch.device) -> int | None:
    return None if is_capturing(device) else stream_handle(device)


def index_tensor(indices: Sequence[int], device: torch.device) -> Tensor:
    """Non-empty `indices` on `device`, without waiting for it. Leave it unchanged."""
    return upload(device, pack(indices), upload_stream(device))


class Grid(NamedTuple):
    blocks: int
    span: int  # tiles for each block
    guide_shift: int
    table: bytes


def make_grid(sizes: Sequence[int], rows: Sequence[int], tile: int, block_limit: int, least_span: int) -> Grid:
    """Share the rows out in tiles of `tile` elements, among at most `block_limit` blocks plus one a row."""
    span = max(least_span, -(-sum(sizes) // (tile * block_limit)))
    firsts = [0, *itertools.accumulate(-(-size // (tile * span)) for size in sizes)]
    blocks, last = firsts[-1], len(sizes) - 1
    shift = (blocks // (_GUIDE_ENTRIES * len(sizes))).bit_length()
    guide = [min(bisect.bisect_right(firsts, mark << shift) - 1, last) for mark in range((blocks >> shift) + 2)]
    return Grid(blocks, span, shift, pack([*firsts, *sizes, *rows, *guide]))
