"""The portable counterpart of a tile: some rows, or pieces of rows, that torch's operators take at once."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.bits import FINGERPRINT_RUN, fingerprint_count
from apogee._multi_tensor.layout import Lists, Path, Section
from apogee._runtime import versions
from apogee._runtime.tensors import is_plain, memory_order

# Elements in a batch. On a GPU this bounds the temporaries; on a CPU it keeps each thread's in the cache.
CPU_BATCH, GPU_BATCH = 2**18, 2**24
_MOST_THREADS = 16
_NORM_RUN = 256  # torch's CPU norm adds in a running sum, which is only accurate over a short run


class Piece(NamedTuple):
    row: int
    start: int
    size: int
    is_whole: bool


def split(section: Section, needs_scratch: bool) -> Iterator[list[Piece]]:
    """The pieces of each batch. Empty rows are left out: they spoil the multi-tensor operators of older torches."""
    limit = CPU_BATCH * min(torch.get_num_threads(), _MOST_THREADS) if section.device.type == "cpu" else GPU_BATCH
    pieces: list[Piece] = []
    filled = 0
    for row, size in zip(section.rows, section.sizes):
        if size and section.path is not Path.FOREACH:
            yield [Piece(row, 0, size, True)]
            continue
        for start in range(0, size, limit if needs_scratch else max(size, 1)):
            length = min(limit, size - start) if needs_scratch else size
            if pieces and needs_scratch and filled + length > limit:
                yield pieces
                pieces, filled = [], 0
            pieces.append(Piece(row, start, length, length == size))
            filled += length
    if pieces:
        yield pieces


class Batch:
    def __init__(self, section: Section, lists: Lists, pieces: list[Piece], untracked: bool, lead: int) -> None:
        """Elements are numbered in the memory order of the column `lead`."""
        self.pieces, self.foreach, self.real = pieces, section.path is Path.FOREACH, section.real
        self._lists, self._untracked, self._lead = lists, untracked, lead
        self._columns: dict[int, list[Tensor]] = {}
        self._orders: list[list[int]] = []
        # In a row of several shapes, elements pair in memory order. Those of one shape follow the last of them.
        row = [] if self.foreach else [c[pieces[0].row] for c in lists if c[pieces[0].row].numel() == pieces[0].size]
        self._pairing = {t.shape: memory_order(t) for t in row} if len({t.shape for t in row}) > 1 else None

    def column(self, position: int) -> list[Tensor]:
        if position not in self._columns:
            self._columns[position] = [self._cut(self._lists[position][piece.row], piece) for piece in self.pieces]
        return self._columns[position]

    def _cut(self, tensor: Tensor, piece: Piece) -> Tensor:
        if self._untracked and (self.foreach or is_plain(tensor)):
            tensor = tensor.data
        if not piece.is_whole:
            return tensor.as_strided((piece.size,), (1,), tensor.storage_offset() + piece.start)
        return tensor if self._pairing is None else tensor.permute(self._pairing[tensor.shape])

    def fingerprints(self, position: int) -> list[Tensor]:
        column = self._lists[position]
        return [column[p.row].narrow(0, p.start // FINGERPRINT_RUN, fingerprint_count(p.size)) for p in self.pieces]

    def load(self, position: int) -> list[Tensor]:
        """The values in the arithmetic dtype: the tensors themselves if they have it."""
        tensors = self.column(position)
        if self._pairing is not None:
            return [tensors[0].reshape(-1).to(self.real, copy=True)]
        if tensors[0].dtype is self.real:
            return tensors
        if self.foreach and tensors[0].is_cuda and versions.TORCH >= (2, 4):
            copies = [torch.empty_like(tensor, dtype=self.real) for tensor in tensors]
            torch._foreach_copy_(copies, tensors)
            return copies
        return [tensor.to(self.real) for tensor in tensors]

    def store(self, position: int, results: list[Tensor], skip: Tensor | None) -> None:
        tensors = self.column(position)
        if results is tensors:
            return
        if self.foreach and skip is None and versions.TORCH >= (2, 1):
            torch._foreach_copy_(tensors, results)
            return
        for tensor, values in zip(tensors, results):
            if versions.is_zero_tensor(tensor):
                continue
            if tensor.layout is torch.strided:
                values = dense(values)
            if self._pairing is not None:
                values = values.view(tensor.shape)
            tensor.copy_(values if skip is None else torch.where(skip, tensor, values.to(tensor.dtype)))

    def flatten(self, values: Sequence[Tensor]) -> list[Tensor]:
        if self._pairing is not None:
            return list(values)
        self._orders = self._orders or list(map(memory_order, self.column(self._lead)))
        return [dense(tensor).permute(order).reshape(-1) for tensor, order in zip(values, self._orders)]

    def unflatten(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        if self._pairing is not None:
            return list(vectors)
        return [
            vector.view([model.shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
            for vector, model, order in zip(vectors, self.column(self._lead), self._orders)
        ]

    def totals(self, values: list[Tensor], largest: bool) -> Tensor:
        """Each piece's sum of squares, or its largest magnitude."""
        order = math.inf if largest else 2
        if self.foreach and values[0].is_cuda and versions.TORCH >= (2, 1):
            norms = torch.stack(torch._foreach_norm(values, order))
        elif self.foreach and not (largest or values[0].is_cuda):
            return torch.stack([squares.sum() for squares in torch._foreach_mul(values, values)])
        else:
            norms = torch.stack([norm(tensor, order) for tensor in values])
        return norms if largest else norms.square()

    def any_not_finite(self, values: list[Tensor]) -> Tensor:
        on_cpu = versions.TORCH >= (2, 4) and values[0].device.type == "cpu"
        if self.foreach and (on_cpu or values[0].is_cuda):
            found = torch.zeros(1, dtype=torch.float32, device=values[0].device)
            torch._amp_foreach_non_finite_check_and_unscale_([each.data for each in values], found, found + 1)
            return found[0] != 0
        return ~self.totals(values, largest=True).isfinite().all()


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def norm(tensor: Tensor, order: float) -> Tensor:
    """The norm of all elements of any kind of tensor, as a scalar tensor that is not sparse."""
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.is_complex():
        tensor = tensor.abs()
    if tensor.numel() == 0:
        return torch.full((), 0.0 if order >= 0 else math.inf, dtype=tensor.dtype, device=tensor.device)
    if order == math.inf:
        return tensor.abs().max()
    if order > 0 and tensor.device.type == "cpu" and tensor.numel() > _NORM_RUN:
        flat = tensor.reshape(-1)
        whole = len(flat) // _NORM_RUN * _NORM_RUN
        runs = torch.linalg.vector_norm(flat[:whole].view(-1, _NORM_RUN), order, dim=1)
        return (runs.pow(order).sum() + flat[whole:].abs().pow(order).sum()) ** (1 / order)
    return torch.linalg.vector_norm(tensor, order)
