"""The portable counterpart of a pointer table: it loads rows in batches, widened, and stores the results."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from apogee.portable.batch import CPU_BATCH, GPU_BATCH, Batch
from apogee.runtime.layout import Path, Section
from apogee.runtime.rules import PerTensor
from apogee.runtime.tensors import is_plain, memory_order
from apogee.runtime.versions import TORCH, is_zero_tensor


class Column:
    """One list's share of a batch."""

    def __init__(self, tensors: list[Tensor], section: Section, start: int, skip: Tensor | None) -> None:
        self.tensors, self.skip, self.dtype = tensors, skip, tensors[0].dtype
        self._wide = section.compute_dtype
        self._foreach = section.path is Path.FOREACH
        self._start = start
        self.flatten = False

    def read(self) -> Batch:
        """The values in the arithmetic dtype. They may be the tensors themselves, so leave them unchanged."""
        if self.flatten:
            return Batch([self.tensors[0].reshape(-1).to(self._wide)], foreach=False)
        return Batch(self.tensors, self._foreach) if self.dtype is self._wide else self.copy()

    def edit(self) -> Batch:
        """The values, to be changed in place and then given to `store`."""
        in_place = self.dtype is self._wide and self.skip is None and not self.flatten
        return Batch(self.tensors, self._foreach) if in_place else self.copy()

    def store(self, batch: Batch) -> None:
        if batch.tensors is self.tensors:
            return
        if self._foreach and self.skip is None and TORCH >= (2, 1):
            torch._foreach_copy_(self.tensors, batch.tensors)
            return
        for tensor, values in zip(self.tensors, batch.tensors):
            if is_zero_tensor(tensor):
                continue
            if tensor.layout is torch.strided and values.layout is not torch.strided:
                values = values.to_dense()
            if self.flatten:
                values = values.view(tensor.shape)
            if self.skip is not None:
                values = torch.where(self.skip, tensor, values.to(tensor.dtype))
            tensor.copy_(values)

    def rounded(self, batch: Batch) -> Batch:
        """`batch` as it would come back from this column."""
        return Batch([values.to(self.dtype).to(self._wide) for values in batch.tensors], batch.foreach)

    def pick(self, value: Any) -> Any:
        """This batch's share of a value that may differ by row."""
        if not isinstance(value, PerTensor):
            return value
        return Batch(list(self.share(value).to(self._wide).unbind()), self._foreach)

    def share(self, value: PerTensor) -> Tensor:
        return value.values[self._start : self._start + len(self.tensors)]

    def copy(self) -> Batch:
        """The values in the arithmetic dtype, in memory of their own."""
        if self._foreach and self.tensors[0].is_cuda and TORCH >= (2, 4):
            copies = [torch.empty_like(tensor, dtype=self._wide) for tensor in self.tensors]
            torch._foreach_copy_(copies, self.tensors)
        else:
            copies = [(t.reshape(-1) if self.flatten else t).to(self._wide, copy=True) for t in self.tensors]
        return Batch(copies, self._foreach)


class Rows:
    """The rows of one section, as the portable functions see them."""

    def __init__(self, section: Section, lists: Sequence[Sequence[Tensor]], untracked: bool) -> None:
        self._section, self._lists, self._untracked = section, lists, untracked

    def zeros(self, sets: int) -> Tensor:
        """`sets` runs of a zero for each row, in the arithmetic dtype."""
        section = self._section
        return torch.zeros(sets, len(section.rows), dtype=section.compute_dtype, device=section.device)

    def batches(self, skip: Tensor | None = None) -> Iterator[list[Column]]:
        """The columns of each batch in turn. Nothing gets stored if `skip` is nonzero."""
        if skip is not None:
            skip = first_element(skip) != 0
            if is_on_host(skip):
                if skip:
                    return
                skip = None
        section = self._section
        for start, stop in self._bounds():
            rows = section.rows[start:stop]
            columns = [Column(self._select(tensors, rows), section, start, skip) for tensors in self._lists]
            if section.path is Path.SINGLE and len({column.tensors[0].shape for column in columns}) > 1:
                _pair_in_memory_order(columns)
            yield columns

    def _select(self, tensors: Sequence[Tensor], rows: list[int]) -> list[Tensor]:
        chosen = [tensors[row] for row in rows]
        if self._untracked and (self._section.path is not Path.SINGLE or is_plain(chosen[0])):
            return [tensor.data for tensor in chosen]
        return chosen

    def _bounds(self) -> Iterator[tuple[int, int]]:
        limit = CPU_BATCH if self._section.device.type == "cpu" else GPU_BATCH
        limit = limit if self._section.path is Path.FOREACH else -1
        start = filled = 0
        for position, size in enumerate(self._section.sizes):
            if position > start and filled + size > limit:
                yield start, position
                start, filled = position, 0
            filled += size
        yield start, len(self._section.sizes)


def _pair_in_memory_order(columns: list[Column]) -> None:
    """Flatten a row of several shapes. Tensors of one shape still pair by index: all follow the last of them."""
    orders = {column.tensors[0].shape: memory_order(column.tensors[0]) for column in columns}
    for column in columns:
        (tensor,) = column.tensors
        column.tensors, column.flatten = [tensor.permute(orders[tensor.shape])], True


def first_element(tensor: Tensor) -> Tensor:
    return tensor[(0,) * tensor.dim()]


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading the tensor's value is possible and waits for nothing."""
    return tensor.device.type == "cpu" and is_plain(tensor)


def set_flag(flag: Tensor, condition: Tensor) -> None:
    first_element(flag.data).masked_fill_(condition, 1)
