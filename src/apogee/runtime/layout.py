"""Sorts the rows of parallel tensor lists by what can process them, and remembers the result.

Row i is the i-th tensor of every list; a column is one list.
"""

from __future__ import annotations

import enum
import struct
from typing import Callable, Sequence

import torch
from torch import Tensor

from apogee.runtime import backend, tensors, versions
from apogee.runtime.cache import BoundedCache

Describe = Callable[[int, int], str]  # (column, row) -> the tensor's name in an error message


class Path(enum.Enum):
    KERNEL = "one launch for all rows"
    FOREACH = "torch's multi-tensor operators"
    SINGLE = "ordinary operators, row by row"


class Section:
    """The rows that share a device, dtypes and a path."""

    def __init__(self, path: Path, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> None:
        self.path, self.device, self.dtypes = path, device, dtypes
        self.compute_dtype = tensors.compute_dtype(dtypes)
        self.rows: list[int] = []
        self.sizes: list[int] = []
        self.schedules: dict[tuple[int, ...], tuple[int, int, bytes]] = {}  # kept here for TensorTable
        self._picked: dict[int, tuple[bytes, bytes]] = {}  # by column: the whole list's addresses, and these rows'

    def pick(self, column: int, addresses: bytes) -> bytes:
        """These rows' share of a whole list's packed addresses, which seldom change."""
        if len(addresses) == 8 * len(self.rows):
            return addresses
        known = self._picked.get(column)
        if known is None or known[0] != addresses:
            share = pack([*map(memoryview(addresses).cast("q").__getitem__, self.rows)])
            known = self._picked[column] = (addresses, share)
        return known[1]


class Layout:
    """All that is known about some lists from their tensors' metadata. It holds no tensor."""

    def __init__(self, lists: Sequence[Sequence[Tensor]], describe: Describe) -> None:
        # (column, row) of the tensors that only some ops can take
        self.sparse: list[tuple[int, int]] = []
        self.expanded: list[tuple[int, int]] = []
        self.not_float: list[tuple[int, int]] = []
        self.all_plain = True
        self._describe = describe
        self._places: set[tuple[int, int]] = set()  # (column, address)
        self._kernels_on: dict[torch.device, bool] = {}
        sections: dict[tuple[Path, torch.device, tuple[torch.dtype, ...]], Section] = {}
        for index, row in enumerate(zip(*lists)):
            self._check(index, row)
            key = (self._choose_path(index, row), row[0].device, tuple(tensor.dtype for tensor in row))
            if key not in sections:
                sections[key] = Section(*key)
            sections[key].rows.append(index)
            sections[key].sizes.append(row[0].numel())
        self.sections = list(sections.values())
        del self._describe, self._places  # a cached layout must not keep a caller's objects alive

    def _check(self, index: int, row: Sequence[Tensor]) -> None:
        describe, first = self._describe, row[0]
        for column, tensor in enumerate(row):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{describe(column, index)} must be a tensor, not {type(tensor).__name__}.")
            if tensor.numel() != first.numel():
                raise RuntimeError(
                    f"Size mismatch: {describe(column, index)} has shape {tuple(tensor.shape)}, "
                    f"but {describe(0, index)} has shape {tuple(first.shape)}."
                )
            if tensor.device != first.device:
                raise RuntimeError(
                    f"{describe(column, index)} ({tensor.device}) is not on the same device "
                    f"as {describe(0, index)} ({first.device})."
                )
            if tensor.dtype not in tensors.FLOATS:
                self.not_float.append((column, index))
            if tensor.layout is not torch.strided:
                self.sparse.append((column, index))

    def _choose_path(self, index: int, row: Sequence[Tensor]) -> Path:
        first = row[0]
        plain = [tensors.is_plain(tensor) for tensor in row]
        uneven = [column for column, tensor in enumerate(row) if plain[column] and not tensors.is_dense(tensor)]
        self.expanded += [(column, index) for column in uneven if tensors.is_expanded(row[column])]
        if not all(plain):
            self.all_plain = False
            return self._single(plain.index(False), index, "is not an ordinary dense tensor")
        places = [(column, tensor.data_ptr()) for column, tensor in enumerate(row) if tensor.numel()]
        repeated = [column for column, address in places if (column, address) in self._places]
        self._places.update(places)
        if repeated:  # side by side, the two rows would race
            return self._single(repeated[0], index, "appears twice in its list")
        if uneven:
            return self._single(uneven[0], index, "has gaps or overlaps in memory")
        if self.not_float and self.not_float[-1][1] == index:
            return self._single(self.not_float[-1][0], index, "has no real floating dtype")
        alike = all(tensor.shape == first.shape and tensor.stride() == first.stride() for tensor in row[1:])
        if not alike:
            by_shape = {tensor.shape: tensor for tensor in row}
            for column, tensor in enumerate(row):
                if not tensors.same_order(tensor, by_shape[tensor.shape]):
                    return self._single(column, index, "lies in memory in another order than its partners")
        if first.device not in self._kernels_on:
            self._kernels_on[first.device] = backend.uses_kernels(first.device)
        if self._kernels_on[first.device]:
            return Path.KERNEL
        return Path.FOREACH if alike else Path.SINGLE

    def _single(self, column: int, index: int, reason: str) -> Path:
        backend.fall_back(f"{self._describe(column, index)} {reason}")
        return Path.SINGLE


class _Known:
    """A layout, with what it takes to recognise its lists again."""

    def __init__(self, layout: Layout, lists: Sequence[Sequence[Tensor]]) -> None:
        self.layout = layout
        # A guard for each list, since one guard refuses a tensor that it meets twice, as in an in-place call.
        self._guards = [versions.metadata_guard(column) for column in lists]
        self._last = [self._record(list(map(Tensor.data_ptr, column))) for column in lists]

    @staticmethod
    def _record(addresses: list[int]) -> tuple[list[int], int, bytes]:
        return addresses, addresses.count(0), pack(addresses)

    def addresses(self, lists: Sequence[Sequence[Tensor]]) -> list[bytes] | None:
        """Each list's packed addresses, or None if these lists have another layout."""
        packed = []
        for index, column in enumerate(lists):
            if not self._guards[index](*column):
                return None
            last, addresses = self._last[index], list(map(Tensor.data_ptr, column))
            if addresses != last[0]:
                nulls, last = last[1], self._record(addresses)
                if last[1] != nulls:  # a storage was freed
                    return None
                self._last[index] = last
            packed.append(last[2])
        return packed


_LOOKALIKES = 8  # layouts kept for lists that agree in length and in their first and last tensors
_layouts: BoundedCache[list[_Known]] = BoundedCache(budget=2**18)  # in tensors


def pack(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def _key(lists: Sequence[Sequence[Tensor]]) -> tuple[object, ...] | None:
    count = len(lists[0])
    if not (count and isinstance(lists[0][0], Tensor) and isinstance(lists[-1][-1], Tensor)):
        return None
    first, last = lists[0][0], lists[-1][-1]
    return backend.requested(), len(lists), count, first.numel(), first.dtype, last.numel(), last.dtype


def recall_layout(lists: Sequence[Sequence[Tensor]]) -> tuple[Layout, list[bytes]] | None:
    """What `learn_layout` would give, if it has met such lists and they hold only plain tensors.

    Any tensor may have been replaced, reshaped or moved since the last call, so both are checked every time.
    """
    for candidate in _layouts.get(_key(lists)) or ():
        addresses = candidate.addresses(lists)
        if addresses is not None:
            return candidate.layout, addresses
    return None


def learn_layout(lists: Sequence[Sequence[Tensor]], describe: Describe) -> tuple[Layout, list[bytes]]:
    """The layout of equally long `lists`, and each list's packed addresses, with 0 for a tensor that has none."""
    layout, key = Layout(lists, describe), _key(lists)
    if key is not None and layout.all_plain:
        known = [_Known(layout, lists), *(_layouts.get(key) or [])[: _LOOKALIKES - 1]]
        _layouts.put(key, known, cost=len(known) * max(len(lists) * len(lists[0]), 32))
    reachable = (lambda tensor: True) if layout.all_plain else tensors.is_plain
    return layout, [pack([tensor.data_ptr() if reachable(tensor) else 0 for tensor in column]) for column in lists]
