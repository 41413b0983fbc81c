"""The multi-tensor engine: check parallel tensor lists once, then run ops on them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apogee.ops import across_shards
from apogee.ops.dispatch import kernel_twin, scalar_for, to_device
from apogee.portable.rows import Rows
from apogee.runtime import backend
from apogee.runtime.layout import Describe, Path, Section, learn_layout, recall_layout
from apogee.runtime.rules import GradControl, PerTensor
from apogee.runtime.shards import has_dtensor, is_dtensor, local_shards
from apogee.runtime.spread import Spread, find_spread
from apogee.runtime.table import TensorTable, index_tensor
from apogee.runtime.tensors import compute_dtype, is_plain

_READY = frozenset([bool, float, type(None)])  # scalar arguments that need no conversion


def _describe_position(column: int, row: int) -> str:
    return f"tensor_lists[{column}][{row}]"


class Plan:
    """Equally long tensor lists, checked and sorted into sections that each take one launch or one portable call.

    Building a plan raises for bad input and writes nothing. It holds addresses, so it serves one step only.
    `written` are the columns that the ops will write. `sparse` are those of gradients, which may be sparse or Partial.
    With `untracked`, writes leave autograd's version counters alone on the portable path too.

    Ops run on this rank's shards of DTensors. Building a plan, `run` with a flag and `join` may then communicate.
    """

    def __init__(
        self,
        lists: Sequence[Sequence[Tensor]],
        describe: Describe = _describe_position,
        *,
        written: Sequence[int] = (),
        sparse: Sequence[int] = (),
        allow_complex: bool = False,
        untracked: bool = False,
    ) -> None:
        self.lists, self.count, self._untracked = lists, len(lists[0]), untracked
        assert set(map(len, lists)) == {self.count}
        self.placed = lists  # with redistributed copies of the DTensors that are placed otherwise than their rows
        self.spread: Spread | None = None
        found = recall_layout(lists)  # first, so that plain lists pay nothing for what follows
        if found is None and any(map(has_dtensor, lists)):
            self.spread = find_spread(lists, describe, written, sparse)
            self.placed = self.spread.place(lists)
            lists = [local_shards(column) for column in self.placed]
            found = recall_layout(lists)
        self._shards = lists
        layout, self._addresses = found or learn_layout(lists, describe)
        self.sections = layout.sections
        self.sparse_rows = [row for _, row in layout.sparse]
        for column, row in layout.not_float:
            tensor = lists[column][row]
            if not (allow_complex and tensor.is_complex()):
                name = tensor.type().rpartition(".")[2].replace("Tensor", "")
                raise RuntimeError(
                    f"{describe(column, row)} is {tensor.dtype}: this operation is not implemented for '{name}'."
                )
        for column, row in layout.sparse:
            if column not in sparse:
                raise RuntimeError(f"{describe(column, row)} must be dense, but is {lists[column][row].layout}.")
        for column, row in layout.expanded:
            if column in written:
                raise RuntimeError(
                    f"{describe(column, row)} cannot be written: several of its elements share one address. Clone it."
                )

    @property
    def spans_ranks(self) -> bool:
        """Whether other ranks hold other parts of some rows."""
        return self.spread is not None and bool(self.spread.axes)

    def run(self, op: Callable[..., Any], *scalars: Any, **options: Any) -> list[Any]:
        """Call `op`, a function of `apogee.portable`, or its kernel for each section; return the results.

        `scalars` are numbers, one-element tensors, PerTensor values or rules made of these, and follow each
        section to its device. `options` go through untouched; a `flag` or `flags` among them ends up set on all
        ranks that share the rows, or on none.
        """
        ordinary = all(map(is_plain, _tensors_in(scalars)))
        calls = [self._prepare(op, section, scalars, ordinary) for section in self.sections]
        results = []
        for function, operand, args in calls:
            if function is op:
                with torch.no_grad():
                    results.append(op(operand, *args, **options))
            else:
                results.append(function(operand, *args, **options))
        if self.spread is not None:
            for flag in (options.get("flag"), *options.get("flags", ())):
                if flag is not None:
                    across_shards.share_flag(self.spread, flag)
        return results

    def run_portable(self, op: Callable[..., Any], **options: Any) -> list[Any]:
        """As `run`, for an op that has no kernel."""
        with torch.no_grad():
            return [op(self._rows(section), **options) for section in self.sections]

    def join(self, results: Sequence[Tensor], device: torch.device, ordered: bool = True, order: float = 1) -> Tensor:
        """One tensor on `device` from one for each section, whose last dimension has an entry for each row.

        If `ordered`, the entries are in the order of the lists. They are those of whole tensors: the values of a
        DTensor's shards are added, or combined as a norm of another `order`.
        """
        if self.spread is None:
            return self._concatenate(results, device, ordered)
        return across_shards.combine(self.spread, self._concatenate(results, device, True), order)

    def _concatenate(self, results: Sequence[Tensor], device: torch.device, ordered: bool) -> Tensor:
        if len(results) == 1:
            return to_device(results[0], device)
        if not results:
            return torch.zeros(0, dtype=torch.float32, device=device)
        dtype = compute_dtype(result.dtype for result in results)
        joined = torch.cat([to_device(result, device).to(dtype) for result in results], -1)
        if not ordered:
            return joined
        rows = [row for section in self.sections for row in section.rows]
        return joined.index_select(-1, index_tensor(sorted(range(self.count), key=rows.__getitem__), device))

    def _prepare(
        self, op: Callable[..., Any], section: Section, scalars: Sequence[Any], ordinary: bool
    ) -> tuple[Callable[..., Any], Any, list[Any]]:
        kernel = section.path is Path.KERNEL
        if kernel and not ordinary:
            backend.fall_back("a scalar argument is not an ordinary tensor")
            kernel = False
        args = [self._localize(value, section, kernel) for value in scalars]
        if not kernel:
            return op, self._rows(section), args
        return kernel_twin(op), TensorTable(section, self._addresses), args

    def _rows(self, section: Section) -> Rows:
        return Rows(section, self._shards, self._untracked)

    def _localize(self, value: Any, section: Section, kernel: bool) -> Any:
        if type(value) in _READY:
            return value
        if type(value) is int:
            return float(value)
        device = section.device
        if isinstance(value, PerTensor):
            values = to_device(value.values, device)
            if len(self.sections) > 1:
                values = values.index_select(-1, index_tensor(section.rows, device))
            return PerTensor(values.contiguous())
        if isinstance(value, GradControl):  # its flag stays a tensor
            skip = None if value.skip is None else to_device(value.skip, device)
            return GradControl(scalar_for(value.scale, device, kernel), skip, value.write_back)
        if isinstance(value, tuple):
            fields = [x if type(x) in _READY else self._localize(x, section, kernel) for x in value]
            return tuple.__new__(type(value), fields)
        return scalar_for(value.full_tensor() if is_dtensor(value) else value, device, kernel)


def _tensors_in(scalars: Sequence[Any]) -> list[Tensor]:
    fields = [field for value in scalars for field in (value if isinstance(value, tuple) else (value,))]
    return [field for field in fields if type(field) not in _READY and isinstance(field, Tensor)]
