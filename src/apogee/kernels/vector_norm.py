"""Norms in three stages of fixed order, so that they repeat bit for bit: by program, by tensor, over all tensors."""

from typing import Optional

import torch
import triton
import triton.language as tl

from apogee.kernels.scalars import flag_not_finite, not_finite, scalar
from apogee.kernels.table import Shape, launch, load, locate, store, tile_at
from apogee.runtime.launcher import Kernel, triton_dtype
from apogee.runtime.rules import CLIP_EPS, Scalar
from apogee.runtime.table import Grid, TensorTable

# The limit bounds the buffer of partial sums, whatever the size of the model.
SHAPE = Shape(block=8192, warps=8, program_limit=2**13)
_FOLD_BLOCK = 1024


@triton.jit
def fold(total, terms, MAXIMUM: tl.constexpr):
    if MAXIMUM:
        nans = tl.sum(tl.where(terms != terms, terms, 0.0))  # tl.max drops NaN
        total = tl.maximum(total, tl.max(terms) + nans, propagate_nan=tl.PropagateNan.ALL)
    else:
        total += tl.sum(terms)
    return total


@triton.jit
def fold_range(terms_ptr, start, stop, MAXIMUM: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((), terms_ptr.dtype.element_ty)
    for offset in range(start, stop, BLOCK):
        lanes = offset + tl.arange(0, BLOCK)
        total = fold(total, tl.load(terms_ptr + lanes, lanes < stop, other=0.0), MAXIMUM)
    return total


@Kernel
def partial_norm_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    inputs, outputs, factor_arg, partials_ptr, MAXIMUM: tl.constexpr,
):  # fmt: skip
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    factor = scalar(factor_arg, FLOAT)
    total = tl.zeros((), FLOAT)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            values = load(inputs, tile, MASKED, FLOAT)
            if outputs is None:
                values *= factor
            else:
                store(outputs, tile, values * factor, MASKED)
            total = fold(total, tl.abs(values) if MAXIMUM else values * values, MAXIMUM)
    tl.store(partials_ptr + tl.program_id(0), total)


@Kernel
def row_norm_kernel(table_ptr, count, partials_ptr, totals_ptr, flag_ptr, MAXIMUM: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) % count
    partials_ptr += tl.program_id(0) // count * tl.load(table_ptr + count)
    total = fold_range(partials_ptr, tl.load(table_ptr + row), tl.load(table_ptr + row + 1), MAXIMUM, BLOCK)
    tl.store(totals_ptr + tl.program_id(0), total)
    flag_not_finite(flag_ptr, total)


def fold_rows(
    table: TensorTable, grid: Grid, partials: torch.Tensor, sets: int, flag: Optional[torch.Tensor], maximum: bool
) -> torch.Tensor:
    """Turn `sets` runs of one value for each program into as many runs of one value for each row."""
    totals = partials.new_empty(sets * table.count)
    args = (grid.table, table.count, partials, totals, flag, maximum, _FOLD_BLOCK)
    row_norm_kernel.launch(sets * table.count, table.device, *args, warps=4)
    return totals


def row_totals(
    table: TensorTable, factor: Scalar, *, flag: Optional[torch.Tensor] = None, maximum: bool = False
) -> torch.Tensor:
    grid = SHAPE.grid(table)
    partials = torch.empty(grid.programs, dtype=table.compute_dtype, device=table.device)
    launch(partial_norm_kernel, SHAPE, table, (0, 1), factor, partials, maximum)
    return fold_rows(table, grid, partials, 1, flag, maximum)


@Kernel
def summary_kernel(
    squares_ptr, count, summary_ptr, max_norm_arg, factor_arg, flag_ptr,
    EPS: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    norm = tl.sqrt(fold_range(squares_ptr, 0, count, False, BLOCK).to(tl.float64))
    ratio = scalar(max_norm_arg, tl.float64) / (norm + scalar(EPS, tl.float64))
    tl.store(summary_ptr, norm.to(FLOAT))
    tl.store(summary_ptr + 1, (tl.where(ratio > 1, 1.0, ratio) * scalar(factor_arg, tl.float64)).to(FLOAT))
    tl.store(summary_ptr + 2, not_finite(norm).to(FLOAT))
    flag_not_finite(flag_ptr, norm)


def summarize(squares: torch.Tensor, max_norm: Scalar, factor: Scalar, flag: Optional[torch.Tensor]) -> torch.Tensor:
    summary = squares.new_empty(3)
    args = (squares, len(squares), summary, max_norm, factor, flag, CLIP_EPS, _FOLD_BLOCK, triton_dtype(squares.dtype))
    summary_kernel.launch(1, squares.device, *args, warps=4, double=True)
    return summary
