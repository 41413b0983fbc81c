"""Scaled copies and sums."""

from typing import Optional, Tuple, Union

import torch
import triton.language as tl

from apogee.kernels.scalars import flag_not_finite, row_scalar, scalar, with_stride
from apogee.kernels.table import Shape, launch, load, locate, rounded, store, tile_at
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import PerTensor, Scalar
from apogee.runtime.table import TensorTable

SHAPE = Shape(block=2048, warps=4)
_CLIP_SHAPE = Shape(block=8192, warps=8)  # with nothing to clip, the time is that of starting the programs


@Kernel
def scale_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    inputs, outputs, factor_arg, flag_ptr,
):  # fmt: skip
    factor = scalar(factor_arg, FLOAT)
    if DEPTH == 1 and flag_ptr is None:  # noqa: SIM102 (the outer test is made at compile time)
        if factor == 1:
            return
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            values = load(inputs, tile, MASKED, FLOAT)
            store(outputs, tile, values * factor, MASKED)
            flag_not_finite(flag_ptr, values)


def scale(table: TensorTable, factor: Scalar, *, flag: Optional[torch.Tensor] = None) -> None:
    in_place = len(table.dtypes) == 1
    may_idle = in_place and flag is None and isinstance(factor, torch.Tensor)
    launch(scale_kernel, _CLIP_SHAPE if may_idle else SHAPE, table, (0, 0 if in_place else 1), factor, flag)


@Kernel
def axpby_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    xs, ys, outputs, a_arg, a_stride, b_arg, b_stride, x_flag_ptr, y_flag_ptr,
):  # fmt: skip
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    a = row_scalar(a_arg, row * a_stride, FLOAT)
    b = row_scalar(b_arg, row * b_stride, FLOAT)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            x = load(xs, tile, MASKED, FLOAT)
            y = load(ys, tile, MASKED, FLOAT)
            store(outputs, tile, a * x + b * y, MASKED)
            flag_not_finite(x_flag_ptr, x)
            flag_not_finite(y_flag_ptr, y)


def axpby(
    table: TensorTable,
    a: Union[Scalar, PerTensor],
    b: Union[Scalar, PerTensor],
    *,
    flags: Tuple[Optional[torch.Tensor], Optional[torch.Tensor]] = (None, None),
) -> None:
    output = 2 if len(table.dtypes) == 3 else 0
    launch(axpby_kernel, SHAPE, table, (0, 1, output), *with_stride(a), *with_stride(b), *flags)


@Kernel
def refresh_masters_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr, weights, masters
):
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            weight = load(weights, tile, MASKED, FLOAT)
            master = load(masters, tile, MASKED, FLOAT)
            store(masters, tile, tl.where(rounded(master, weights) == weight, master, weight), MASKED)


def refresh_masters(table: TensorTable) -> None:
    launch(refresh_masters_kernel, SHAPE, table, (0, 1))
