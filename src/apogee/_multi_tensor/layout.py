"""Sorts the rows of parallel tensor lists by what can process them, and remembers the result."""

from __future__ import annotations

import enum
from typing import Any, Callable, Container, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from apogee._multi_tensor.bits import fingerprint_count
from apogee._multi_tensor.cache import BoundedCache
from apogee._multi_tensor.overlap import extent, find_sharing
from apogee._multi_tensor.table import pack, unpack
from apogee._runtime import backend, tensors, versions
from apogee._runtime.gpu import C_TYPES, Gpu

Lists = Sequence[Sequence[Tensor]]
Describe = Callable[[int, int], str]  # (column, row) -> the tensor's name in an error message
Addresses = Tuple[bytes, ...]  # packed, for each list


class Roles(NamedTuple):
    written: tuple[int, ...]
    has_fingerprints: bool  # as the last list, with an int64 for each run of elements


class Path(enum.Enum):
    KERNEL = "one launch for all rows"
    FOREACH = "torch's multi-tensor operators"
    SINGLE = "ordinary operators, row by row"


class Section:
    """The rows that share a device, dtypes and a path, and no memory."""

    def __init__(self, path: Path, device: torch.device, dtypes: tuple[torch.dtype, ...], real: torch.dtype) -> None:
        self.path, self.device, self.dtypes, self.real = path, device, dtypes, real
        self.gpu: Gpu | None = None
        self.rows: list[int] = []
        self.sizes: list[int] = []
        self.runners: dict[Any, Any] = {}  # what plans have worked out for jobs on these rows
        self._picked: dict[int, tuple[bytes, bytes]] = {}  # by column: the whole list's addresses, and these rows'

    def pick(self, column: int, addresses: bytes) -> bytes:
        """These rows' share of a whole list's packed addresses, which seldom change."""
        if len(addresses) == 8 * len(self.rows):
            return addresses
        known = self._picked.get(column)
        if known is None or known[0] != addresses:
            known = self._picked[column] = (addresses, pack(map(unpack(addresses).__getitem__, self.rows)))
        return known[1]


def _arithmetic_dtype(dtypes: Sequence[torch.dtype], device: torch.device) -> torch.dtype:
    counts = (torch.int32 in dtypes or torch.int64 in dtypes) and device.type != "mps"  # too long for float32
    return tensors.compute_dtype([*dtypes, torch.float64] if counts else dtypes)


class Layout:
    """All that is known about some lists from their tensors' metadata and addresses. It holds no tensor."""

    def __init__(self, lists: Lists, roles: Roles, describe: Describe) -> None:
        self.roles, self.backend = roles, backend.requested()
        # (column, row) of the tensors that only some jobs can take
        self.sparse: list[tuple[int, int]] = []
        self.expanded: list[tuple[int, int]] = []
        self.not_float: list[tuple[int, int]] = []
        depth = len(lists) - roles.has_fingerprints
        rows = list(zip(*lists[:depth]))
        for index, row in enumerate(rows):
            self._check(index, row, describe)
            assert depth == len(lists) or lists[-1][index].numel() == fingerprint_count(row[0].numel())
        plain = [list(map(tensors.is_plain, column)) for column in lists]
        self.all_plain = all(map(all, plain))
        places = [[t.data_ptr() if ok else 0 for t, ok in zip(*pair)] for pair in zip(lists, plain)]
        self._extents = [[extent(t) if ok else 0 for t, ok in zip(*pair)] for pair in zip(lists[:depth], plain)]
        self.sharing = find_sharing(places[:depth], self._extents, roles.written)
        self._empties = [column.count(0) for column in places]
        self._note(tuple(map(pack, places)))
        # A guard for each list, since one guard refuses a tensor that it meets twice, as in an in-place call.
        self._guards = [versions.metadata_guard(column) for column in lists] if self.all_plain and rows else []

        gpus: dict[torch.device, Gpu | None] = {}
        sections: dict[tuple[Any, ...], Section] = {}
        for index, row in enumerate(rows):
            path, device = self._best_path(index, row, [column[index] for column in plain], describe), row[0].device
            if path is not Path.SINGLE:
                if device not in gpus:
                    gpus[device] = backend.gpu_for(device)
                path = Path.KERNEL if gpus[device] else Path.SINGLE if path is Path.KERNEL else path
            dtypes = tuple(column[index].dtype for column in lists)
            key = (self.sharing.waves.get(index, 0), path, device, dtypes)
            if key not in sections:
                sections[key] = Section(path, device, dtypes, _arithmetic_dtype(dtypes[:depth], device))
                sections[key].gpu = gpus[device] if path is Path.KERNEL else None
            sections[key].rows.append(index)
            sections[key].sizes.append(row[0].numel())
        self.sections = [sections[key] for key in sorted(sections, key=lambda key: key[0])]
        self.devices = list(dict.fromkeys(section.device for section in self.sections))
        is_double = any(section.real in (torch.float64, torch.complex128) for section in self.sections)
        self.totals_dtype = torch.float64 if is_double else torch.float32

    def _check(self, index: int, row: Sequence[Tensor], describe: Describe) -> None:
        first = row[0]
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

    def _best_path(self, index: int, row: Sequence[Tensor], plain: list[bool], describe: Describe) -> Path:
        """FOREACH if a kernel and torch's multi-tensor operators could both take the row; KERNEL if only the first."""

        def single(column: int, reason: str) -> Path:
            backend.fall_back(f"{describe(column, index)} {reason}")
            return Path.SINGLE

        uneven = [column for column, tensor in enumerate(row) if plain[column] and not tensors.is_dense(tensor)]
        self.expanded += [(column, index) for column in uneven if tensors.is_expanded(row[column])]
        if not all(plain):
            return single(plain.index(False), "is not an ordinary dense tensor")
        if uneven:
            return single(uneven[0], "has gaps or overlaps in memory")
        if index in self.sharing.tangled:
            return single(0, "is in a row whose tensors overlap in part")
        for column, tensor in enumerate(row):
            if tensor.dtype not in C_TYPES:
                return single(column, f"is {tensor.dtype}")
        if all(tensor.shape == row[0].shape and tensor.stride() == row[0].stride() for tensor in row[1:]):
            return Path.FOREACH
        by_shape = {tensor.shape: tensor for tensor in row}
        for column, tensor in enumerate(row):
            if not tensors.same_order(tensor, by_shape[tensor.shape]):
                return single(column, "lies in memory in another order than its partners")
        return Path.KERNEL

    def _note(self, packed: Addresses, starts: frozenset[int] | None = None) -> None:
        if starts is None:
            starts = frozenset(place for column in self.roles.written for place in unpack(packed[column]) if place)
        self.last = (packed, starts)  # as one value, since threads share layouts

    def locate(self, lists: Lists, steady: Container[int] = ()) -> Addresses | None:
        """Each list's addresses, or None if these lists have another layout.

        Any tensor may have been replaced, reshaped or moved since the last call. The caller knows that the `steady`
        lists hold the same objects as then, and that only a move could have changed those.
        """
        if not self._guards:
            return None
        (before, starts), moved, now = self.last, {}, []
        for index, column in enumerate(lists):
            if index not in steady and not self._guards[index](*column):
                return None
            now.append(pack(map(Tensor.data_ptr, column)))
            if now[index] != before[index]:
                moved[index] = unpack(now[index])
                freed = moved[index].count(0) != self._empties[index]
                if freed or (index in steady and not self._guards[index](*column)):
                    return None
        if not moved:
            return before
        # A list that is only read, as gradients are, moves often. It is enough to see that it hit no written tensor.
        only_read = moved.keys().isdisjoint(self.roles.written) and all(map(starts.isdisjoint, moved.values()))
        if not only_read:
            places = list(map(unpack, now[: len(self._extents)]))
            if find_sharing(places, self._extents, self.roles.written) != self.sharing:
                return None
        packed = tuple(now[index] if index in moved else known for index, known in enumerate(before))
        self._note(packed, starts if only_read else None)
        return packed


_LOOKALIKES = 8  # layouts kept for lists that agree in length and in their first and last tensors
_layouts: BoundedCache[list[Layout]] = BoundedCache(budget=2**18)  # in tensors


def _key(lists: Lists, roles: Roles) -> tuple[object, ...] | None:
    count = len(lists[0])
    if not (count and isinstance(lists[0][0], Tensor) and isinstance(lists[-1][-1], Tensor)):
        return None
    first, last = lists[0][0], lists[-1][-1]
    return backend.requested(), roles, len(lists), count, first.numel(), first.dtype, last.numel(), last.dtype


def recall_layout(lists: Lists, roles: Roles) -> tuple[Layout, Addresses] | None:
    """What `learn_layout` would give, if it has met such lists and they hold only plain tensors."""
    for candidate in _layouts.get(_key(lists, roles)) or ():
        addresses = candidate.locate(lists)
        if addresses is not None:
            return candidate, addresses
    return None


def learn_layout(lists: Lists, roles: Roles, describe: Describe) -> tuple[Layout, Addresses]:
    """The layout of equally long `lists`, and their addresses, with 0 for a tensor that has none."""
    layout, key = Layout(lists, roles, describe), _key(lists, roles)
    addresses = layout.last[0]
    if key is not None and layout.all_plain:
        known = [layout, *(_layouts.get(key) or [])[: _LOOKALIKES - 1]]
        _layouts.put(key, known, cost=len(known) * max(len(lists) * len(lists[0]), 32))
    return layout, addresses
