"""The last stage of a parameter's gradient: adding up the programs' partial rows, in a fixed order."""

from typing import Optional

import torch
import triton
import triton.language as tl

from apogee.kernels.launcher import Kernel
from apogee.kernels.sizing import power_of_two, processors

_TILE = 4096


@triton.jit
def _sum_into(out_ptr, partials_ptr, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), partials_ptr.dtype.element_ty)
    for start in range(0, count, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        total += tl.load(
            partials_ptr + rows * WIDTH + columns[None, :], (rows < count) & (columns < WIDTH)[None, :], 0.0
        )
    tl.store(out_ptr + columns, tl.sum(total, 0).to(out_ptr.dtype.element_ty), columns < WIDTH)


@Kernel
def column_sums_kernel(
    partials_ptr, count, first_ptr, second_ptr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    if tl.program_id(0) < tl.cdiv(WIDTH, COLUMNS):
        _sum_into(first_ptr, partials_ptr, count, WIDTH, ROWS, COLUMNS)
    elif second_ptr is not None:
        _sum_into(second_ptr, partials_ptr + tl.cast(count, tl.int64) * WIDTH, count, WIDTH, ROWS, COLUMNS)


def column_sums(partials: torch.Tensor, first: torch.Tensor, second: Optional[torch.Tensor] = None) -> None:
    """Sum the contiguous `partials`, [1 or 2, count, width], over `count` into one or two vectors."""
    sets, count, width = partials.shape
    # Narrow tiles, so that there are programs enough. A tile of one row spills registers.
    columns = min(max(8, power_of_two(width // (2 * processors(partials.device)))), _TILE // 4)
    programs = sets * -(-width // columns)
    column_sums_kernel.launch(
        programs, partials.device, partials, count, first, second, width, _TILE // columns, columns, warps=4
    )
