"""The multi-tensor engine: check parallel tensor lists once, then run ops on them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apogee.ops.dispatch import kernel_twin, scalar_for, to_device
from apogee.portable.rows import Rows
from apogee.runtime import backend
from apogee.runtime.layout import Describe, Path, Section, find_layout, pack
from apogee.runtime.rules import GradControl, PerTensor
from apogee.runtime.table import TensorTable, upload
from apogee.runtime.tensors import compute_dtype, is_plain

_READY = frozenset([bool, float, type(None)])  # scalar arguments that need no conversion


def _describe_position(column: int, row: int) -> str:
    return f"tensor_lists[{column}][{row}]"


class Plan:
    """Equally long tensor lists, checked and sorted into sections that each take one launch or one portable call.

    Building a plan raises for bad input and writes nothing. It holds addresses, so it serves one step only.
    `written` are the columns that the ops will write and `sparse` those that may be sparse. With `untracked`,
    writes leave autograd's version counters alone on the portable path too.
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
        layout, self._addresses = find_layout(lists, describe)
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

    def run(self, op: Callable[..., Any], *scalars: Any, **options: Any) -> list[Any]:
        """Call `op`, a function of `apogee.portable`, or its kernel for each section; return the results.

        `scalars` are numbers, one-element tensors, PerTensor values or rules made of these, and follow each
        section to its device. `options` go through untouched.
        """
        calls = [self._prepare(op, section, scalars) for section in self.sections]
        results = []
        for function, operand, args in calls:
            if function is op:
                with torch.no_grad():
                    results.append(op(operand, *args, **options))
            else:
                results.append(function(operand, *args, **options))
        return results

    def run_portable(self, op: Callable[..., Any], **options: Any) -> list[Any]:
        """As `run`, for an op that has no kernel."""
        with torch.no_grad():
            return [op(self._rows(section), **options) for section in self.sections]

    def join(self, results: Sequence[Tensor], device: torch.device, ordered: bool = True) -> Tensor:
        """One vector on `device` from a vector for each section; if `ordered`, in the order of the lists."""
        if len(results) == 1:
            return to_device(results[0], device)
        if not results:
            return torch.zeros(0, dtype=torch.float32, device=device)
        dtype = compute_dtype(result.dtype for result in results)
        joined = torch.cat([to_device(result, device).to(dtype) for result in results])
        if not ordered:
            return joined
        rows = [row for section in self.sections for row in section.rows]
        return joined[index_tensor(sorted(range(self.count), key=rows.__getitem__), device)]

    def _prepare(
        self, op: Callable[..., Any], section: Section, scalars: Sequence[Any]
    ) -> tuple[Callable[..., Any], Any, list[Any]]:
        kernel = section.path is Path.KERNEL
        if kernel and not all(map(is_plain, _tensors_in(scalars))):
            backend.fall_back("a scalar argument is not an ordinary tensor")
            kernel = False
        args = [self._localize(value, section, kernel) for value in scalars]
        if not kernel:
            return op, self._rows(section), args
        return kernel_twin(op), TensorTable(section, self._addresses), args

    def _rows(self, section: Section) -> Rows:
        return Rows(section, self.lists, self._untracked)

    def _localize(self, value: Any, section: Section, kernel: bool) -> Any:
        if type(value) in _READY:
            return value
        if type(value) is int:
            return float(value)
        device = section.device
        if isinstance(value, PerTensor):
            values = to_device(value.values, device)
            whole = len(self.sections) == 1
            return PerTensor(values.contiguous() if whole else values[index_tensor(section.rows, device)])
        if isinstance(value, GradControl):  # its flag stays a tensor
            skip = None if value.skip is None else to_device(value.skip, device)
            return GradControl(scalar_for(value.scale, device, kernel), skip, value.write_back)
        if isinstance(value, tuple):
            fields = [x if type(x) in _READY else self._localize(x, section, kernel) for x in value]
            return tuple.__new__(type(value), fields)
        return scalar_for(value, device, kernel)


def _tensors_in(scalars: Sequence[Any]) -> list[Tensor]:
    fields = [field for value in scalars for field in (value if isinstance(value, tuple) else (value,))]
    return [field for field in fields if type(field) not in _READY and isinstance(field, Tensor)]


def index_tensor(indices: Sequence[int], device: torch.device) -> Tensor:
    """Non-empty `indices` on `device`, without waiting for it."""
    if device.type == "cuda":
        return upload(device, pack(indices))[0]
    return torch.tensor(indices, dtype=torch.int64, device=device)
