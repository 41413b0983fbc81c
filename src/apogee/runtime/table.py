"""The pointer table through which one launch reaches any number of tensors.

For n rows it holds int64s: the first program of each row and then the number of programs (n + 1), the sizes (n),
and for each column the addresses (n). `kernels/table.py` reads it.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from apogee.runtime.cache import BoundedCache
from apogee.runtime.capture import outside_capture
from apogee.runtime.layout import Section, pack
from apogee.runtime.versions import is_capturing, stream_handle

_uploads: BoundedCache[list[Tensor]] = BoundedCache(budget=4 * 2**20)  # in bytes
_captured: dict[tuple[object, ...], list[Tensor]] = {}  # a graph may replay at any time, so these stay


def upload(
    device: torch.device, head: bytes, body: tuple[bytes, ...] = (), dtypes: tuple[torch.dtype, ...] = ()
) -> list[Tensor]:
    """Packed int64s on `device`, without waiting for it: the whole, then each part of `body` viewed as its dtype.

    Uploads are found by their content and never overwritten, so queued work and captured graphs keep what they saw.
    """
    capturing = is_capturing(device)
    key = (device, None if capturing else stream_handle(device), head, body, dtypes)
    views = _captured.get(key) if capturing else _uploads.get(key)
    if views is not None:
        return views
    whole = torch.frombuffer(bytearray().join([head, *body]), dtype=torch.int64)
    if device.type == "cuda":
        with outside_capture(device):
            whole = whole.to(device) if capturing else whole.pin_memory().to(device, non_blocking=True)
    columns = whole[len(head) // 8 :].chunk(len(dtypes)) if dtypes else ()
    views = [whole, *(column.view(dtype) for column, dtype in zip(columns, dtypes))]
    if capturing:
        _captured[key] = views
    else:
        _uploads.put(key, views, cost=max(8 * len(whole), 1024))
    return views


def index_tensor(indices: Sequence[int], device: torch.device) -> Tensor:
    """Non-empty `indices` on `device`, without waiting for it."""
    if device.type == "cuda":
        return upload(device, pack(indices))[0]
    return torch.tensor(indices, dtype=torch.int64, device=device)


class Grid(NamedTuple):
    """A table on the device, laid out for one tile size."""

    programs: int
    span: int  # tiles for each program
    table: Tensor
    columns: list[Tensor]  # each points at a column's addresses, and has the dtype of the tensors behind them


class TensorTable:
    """The rows of one section, as the kernels see them."""

    def __init__(self, section: Section, addresses: Sequence[bytes]) -> None:
        """`addresses` has those of each whole list."""
        self.device, self.dtypes, self.compute_dtype = section.device, section.dtypes, section.compute_dtype
        self.count = len(section.rows)
        self._section = section
        self._addresses = tuple(map(section.pick, itertools.count(), addresses))

    def grid(self, tile: int, program_limit: int, least_span: int) -> Grid:
        """Share the rows out in tiles of `tile` elements, among at most `program_limit` programs plus one a row."""
        schedules, sizes = self._section.schedules, self._section.sizes
        key = (tile, program_limit, least_span)
        if key not in schedules:
            span = max(least_span, -(-sum(sizes) // (tile * program_limit)))
            firsts = [0, *itertools.accumulate(-(-size // (tile * span)) for size in sizes)]
            schedules[key] = (firsts[-1], span, pack(firsts + sizes))
        programs, span, head = schedules[key]
        table, *columns = upload(self.device, head, self._addresses, self.dtypes)
        return Grid(programs, span, table, columns)
