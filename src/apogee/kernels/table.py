"""Reaching tensors through the pointer table of `runtime/table.py`.

Every multi-tensor kernel has this shape, which compiles its body twice: with 128-bit accesses for whole tiles
of aligned tensors, and with masked ones for the rest.

    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            store(outputs, tile, 2 * load(inputs, tile, MASKED, FLOAT), MASKED)
"""

from typing import Any, NamedTuple, Optional, Sequence

import torch
import triton
import triton.language as tl

from apogee.runtime.launcher import Kernel, triton_dtype
from apogee.runtime.table import Grid, TensorTable

# Masked tiles are this much narrower. At full width their pointers would set the kernel's register count.
_NARROWING = tl.constexpr(4)


class Shape(NamedTuple):
    """How a kernel is launched. The values in use were the fastest of a sweep on an H200."""

    block: int  # at least 8 for each thread, so that no two threads hold one element of the narrowest tile
    warps: int
    program_limit: int = 2**30
    least_span: int = 1  # tiles for each program, which share its search and its set-up

    def tile(self, table: TensorTable) -> int:
        return self.block // 2 if table.compute_dtype is torch.float64 else self.block  # the same registers

    def grid(self, table: TensorTable) -> Grid:
        return table.grid(self.tile(table), self.program_limit, self.least_span)


_UPDATE, _LEAN_UPDATE = Shape(block=1024, warps=4), Shape(block=512, warps=2, least_span=3)


def update_shape(table: TensorTable) -> Shape:
    """For Adam and SGD. With 16-bit state an element moves too few bytes to pay for a small program's set-up."""
    return _LEAN_UPDATE if table.dtypes[1] is table.dtypes[2] is torch.bfloat16 else _UPDATE


def launch(kernel: Kernel, shape: Shape, table: TensorTable, slots: Sequence[Optional[int]], *args: Any) -> None:
    """Run a multi-tensor kernel. `slots` names the column for each of its list parameters; absent ones are None."""
    grid, depth, float_type = shape.grid(table), len(table.dtypes), triton_dtype(table.compute_dtype)
    columns = [grid.columns[slot] if slot is not None and slot < depth else None for slot in slots]
    common = (grid.table, table.count, grid.span, depth, shape.tile(table), float_type)
    double = float_type is tl.float64
    kernel.launch(grid.programs, table.device, *common, *columns, *args, warps=shape.warps, double=double)


@triton.jit
def locate(table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's row, the row's size, and the starts and the stops of its (unmasked, masked) tiles."""
    # A search keeps the table's size independent of the tensors' sizes; other programs hide its latency.
    program = tl.program_id(0)
    row = program * 0
    beyond = row + count
    while beyond - row > 1:
        middle = (row + beyond) >> 1
        reached = tl.load(table_ptr + middle) <= program
        row = tl.where(reached, middle, row)
        beyond = tl.where(reached, beyond, middle)
    entry_ptr = table_ptr + count + 1 + row
    size = tl.load(entry_ptr)
    address_bits = size * 0
    for column in tl.static_range(DEPTH):
        address_bits |= tl.load(entry_ptr + (column + 1) * count)
    first = (program - tl.load(table_ptr + row)) * span
    end = tl.minimum((first + span) * BLOCK, size)
    split = tl.where((address_bits & 15) == 0, end // BLOCK, first)
    narrow: tl.constexpr = BLOCK // _NARROWING
    return row, size, (first, split * _NARROWING), (split, (end + narrow - 1) // narrow)


@triton.jit
def tile_at(row, size, index, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    width: tl.constexpr = BLOCK // (1 + MASKED * (_NARROWING - 1))
    start = tl.cast(index, tl.int64) * width
    lanes = tl.arange(0, width)
    return row, start, lanes, lanes < tl.minimum(size - start, width).to(tl.int32)


@triton.jit
def _pointers(column, tile, MASKED: tl.constexpr):
    start_ptr = tl.load(column.to(tl.pointer_type(tl.int64)) + tile[0]).to(column.dtype) + tile[1]
    if not MASKED:
        # The hint only holds on a pointer made here, and would leak into the masked variant if that shared it.
        start_ptr = tl.multiple_of(start_ptr, 16)
    return start_ptr + tile[2]


@triton.jit
def load(column, tile, MASKED: tl.constexpr, FLOAT: tl.constexpr):
    if MASKED:
        values = tl.load(_pointers(column, tile, MASKED), tile[3], other=0.0)
    else:
        values = tl.load(_pointers(column, tile, MASKED))
    return values.to(FLOAT)


@triton.jit
def store(column, tile, values, MASKED: tl.constexpr):
    if MASKED:
        tl.store(_pointers(column, tile, MASKED), values.to(column.dtype.element_ty), tile[3])
    else:
        tl.store(_pointers(column, tile, MASKED), values.to(column.dtype.element_ty))


@triton.jit
def rounded(values, column):
    """`values` as they would come back from `column`."""
    return values.to(column.dtype.element_ty).to(values.dtype)
