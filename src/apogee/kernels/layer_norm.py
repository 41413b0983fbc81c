"""LayerNorm and RMSNorm.

A tile is ROWS rows of BLOCK columns: many narrow rows, one row, or a part of a row that is too wide for the
registers. The width is a constant, so that the masks of widths like 1000 still allow 128-bit accesses.
"""

import math
from typing import Optional, Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apogee.kernels import layer_norm_shapes as shapes
from apogee.kernels.column_sums import column_sums
from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.scalars import load_parameter, scalar
from apogee.kernels.sizing import processors


@triton.jit
def _tile_rows(tile, ROWS: tl.constexpr):
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _load(row_ptr, present, columns, WIDTH: tl.constexpr, FLOAT: tl.constexpr):
    return tl.load(row_ptr + columns, present & (columns < WIDTH), 0.0).to(FLOAT)


@triton.jit
def _row_sums(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _mean(x, lanes, STORED_BITS: tl.constexpr, WIDTH: tl.constexpr):
    """Exact for a constant row, where a rounding error would be normalized as if it were the signal."""
    total = _row_sums(x)
    mean = total / WIDTH
    if STORED_BITS == 16:  # their sum is exact, so only the division errs
        excess = tl.fma(mean, tl.full((), -WIDTH, x.dtype), total)
    else:
        excess = _row_sums(tl.where(lanes < WIDTH, x - mean, 0.0))
    return mean + excess / WIDTH


@triton.jit
def _wide_statistics(x_ptr, present, RMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr):
    """The mean and the sum of squared deviations, from one read: Welford's update in each lane, then a merge."""
    lanes = tl.arange(0, BLOCK)[None, :]
    means, squares = tl.zeros((1, BLOCK), FLOAT), tl.zeros((1, BLOCK), FLOAT)
    for start in range(0, WIDTH, BLOCK):
        x = _load(x_ptr, present, start + lanes, WIDTH, FLOAT)
        if RMS:
            squares += x * x
        else:
            deviation = tl.where(start + lanes < WIDTH, x - means, 0.0)
            means += deviation * (1 / tl.cast(start // BLOCK + 1, FLOAT))
            squares += deviation * (x - means)
    if RMS:
        mean = tl.zeros((1, 1), FLOAT)  # summing the constant `means` would have every thread repeat the whole row
    else:
        counts = (WIDTH // BLOCK + (lanes < WIDTH % BLOCK)).to(FLOAT)
        mean = _row_sums(means * counts) / WIDTH
        mean += _row_sums((means - mean) * counts) / WIDTH  # as in `_mean`
        squares += counts * (means - mean) * (means - mean)
    return mean, _row_sums(squares)


@Kernel
def layer_norm_forward_kernel(
    x_ptr, x_stride, weight_ptr, bias_ptr, y_ptr, mean_ptr, invvar_ptr, count, eps,
    STRIDE_UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    rows, lanes = _tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    present = rows < count
    x_ptr += rows * x_stride * STRIDE_UNIT
    if WIDTH <= BLOCK:
        centred = _load(x_ptr, present, lanes, WIDTH, FLOAT)
        if mean_ptr is not None:
            mean = _mean(centred, lanes, x_ptr.dtype.element_ty.primitive_bitwidth, WIDTH)
            centred = tl.where(lanes < WIDTH, centred - mean, 0.0)
        squares = _row_sums(centred * centred)
    else:
        mean, squares = _wide_statistics(x_ptr, present, mean_ptr is None, WIDTH, BLOCK, FLOAT)
    invvar = 1 / tl.sqrt(squares / WIDTH + scalar(eps, FLOAT))
    for start in range(0, WIDTH, BLOCK):
        columns = start + lanes
        if WIDTH <= BLOCK:
            y = centred * invvar
        else:
            y = (_load(x_ptr, present, columns, WIDTH, FLOAT) - mean) * invvar
        if weight_ptr is not None:
            y *= load_parameter(weight_ptr, columns, 1, WIDTH, FLOAT)
        if bias_ptr is not None:
            y += load_parameter(bias_ptr, columns, 0, WIDTH, FLOAT)
        tl.store(y_ptr + rows * WIDTH + columns, y.to(y_ptr.dtype.element_ty), present & (columns < WIDTH))
    tl.store(invvar_ptr + rows, invvar, present)
    if mean_ptr is not None:
        tl.store(mean_ptr + rows, mean, present)


@triton.jit
def _backward_terms(
    dy_ptr, saved_ptr, present, columns, mean, invvar, weight, weight_ptr, bias, eps,
    FROM_OUTPUT: tl.constexpr, WIDTH: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """dy, the normalized input, and dy * weight."""
    dy, saved = _load(dy_ptr, present, columns, WIDTH, FLOAT), _load(saved_ptr, present, columns, WIDTH, FLOAT)
    if not FROM_OUTPUT:
        normalized = (saved - mean) * invvar
    elif weight_ptr is None:
        normalized = saved - bias
    else:
        divisor = tl.where(tl.abs(weight) >= eps, weight, tl.where(weight < 0, -eps, eps))
        normalized = (saved - bias) * tl.where(divisor == 0, 0.0, 1 / divisor)
    return dy, normalized, dy * weight


@triton.jit
def _statistics(mean_ptr, invvar_ptr, rows, present, FLOAT: tl.constexpr):
    if mean_ptr is None:
        mean = tl.zeros(rows.shape, FLOAT)
    else:
        mean = tl.load(mean_ptr + rows, present, 0.0).to(FLOAT)
    return mean, tl.load(invvar_ptr + rows, present, 0.0).to(FLOAT)


@Kernel
def layer_norm_row_sums_kernel(
    dy_ptr, dy_stride, saved_ptr, saved_stride, mean_ptr, invvar_ptr, weight_ptr, bias_ptr, sums_ptr, count, eps,
    FROM_OUTPUT: tl.constexpr, STRIDE_UNIT: tl.constexpr, WIDTH: tl.constexpr, FLOAT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For rows too wide for the registers: each one's sums of g * normalized and of g, where g = dy * weight."""
    rows = _tile_rows(tl.program_id(0), 1)
    present = rows < count
    mean, invvar = _statistics(mean_ptr, invvar_ptr, rows, present, FLOAT)
    dy_ptr += rows * dy_stride * STRIDE_UNIT
    saved_ptr += rows * saved_stride * STRIDE_UNIT
    along, total = tl.zeros((1, BLOCK), FLOAT), tl.zeros((1, BLOCK), FLOAT)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        weight = load_parameter(weight_ptr, columns, 1, WIDTH, FLOAT)
        bias = load_parameter(bias_ptr, columns, 0, WIDTH, FLOAT)
        _, normalized, g = _backward_terms(
            dy_ptr, saved_ptr, present, columns, mean, invvar, weight, weight_ptr, bias, scalar(eps, FLOAT),
            FROM_OUTPUT, WIDTH, FLOAT,
        )  # fmt: skip
        along += g * normalized
        total += g
    tl.store(sums_ptr + 2 * rows, _row_sums(along))
    tl.store(sums_ptr + 2 * rows + 1, _row_sums(total))


@Kernel
def layer_norm_backward_kernel(
    dy_ptr, dy_stride, saved_ptr, saved_stride, mean_ptr, invvar_ptr, weight_ptr, bias_ptr, sums_ptr, count, eps,
    FROM_OUTPUT: tl.constexpr, STRIDE_UNIT: tl.constexpr, WIDTH: tl.constexpr, FLOAT: tl.constexpr,
    dx_ptr, partials_ptr, RMS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    SUM_BIAS: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th tile of its columns, and keeps their parameter gradients in registers."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    worker, workers = tl.program_id(0) // blocks, tl.num_programs(0) // blocks
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    floor = scalar(eps, FLOAT)
    dweight, dbias = tl.zeros((ROWS, BLOCK), FLOAT), tl.zeros((ROWS, BLOCK), FLOAT)
    weight = load_parameter(weight_ptr, columns, 1, WIDTH, FLOAT)
    bias = load_parameter(bias_ptr, columns, 0, WIDTH, FLOAT)
    for tile in tl.range(worker, tl.cdiv(count, ROWS), workers, num_stages=STAGES):
        rows = _tile_rows(tile, ROWS)
        present = rows < count
        mean, invvar = _statistics(mean_ptr, invvar_ptr, rows, present, FLOAT)
        if BLOCK > 8192:  # the registers have no room to keep it between rows
            weight = load_parameter(weight_ptr, columns, 1, WIDTH, FLOAT)
        dy, normalized, g = _backward_terms(
            dy_ptr + rows * dy_stride * STRIDE_UNIT, saved_ptr + rows * saved_stride * STRIDE_UNIT, present, columns,
            mean, invvar, weight, weight_ptr, bias, floor, FROM_OUTPUT, WIDTH, FLOAT,
        )  # fmt: skip
        dweight += dy * normalized
        dbias += dy
        if sums_ptr is not None:
            along, total = tl.load(sums_ptr + 2 * rows, present), tl.load(sums_ptr + 2 * rows + 1, present)
        else:
            along, total = _row_sums(g * normalized), _row_sums(g)
        dx = g - normalized * (along / WIDTH)
        if not RMS:
            dx -= total / WIDTH
        tl.store(
            dx_ptr + rows * WIDTH + columns, (dx * invvar).to(dx_ptr.dtype.element_ty), present & (columns < WIDTH)
        )
    if weight_ptr is not None:
        tl.store(
            partials_ptr + worker.to(tl.int64) * WIDTH + columns, tl.sum(dweight, 0, keep_dims=True), columns < WIDTH
        )
        worker += workers
    if SUM_BIAS:
        tl.store(
            partials_ptr + worker.to(tl.int64) * WIDTH + columns, tl.sum(dbias, 0, keep_dims=True), columns < WIDTH
        )


def _row_stride(tensor: Tensor, width: int) -> int:
    return width if tensor.is_contiguous() else tensor.stride(0)


def _is_double(*tensors: Optional[Tensor]) -> bool:
    return any(tensor is not None and tensor.dtype is torch.float64 for tensor in tensors)


def forward(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    rms: bool,
    out_dtype: torch.dtype,
    width: int,
) -> Tuple[Tensor, Optional[Tensor], Tensor]:
    double = out_dtype is torch.float64 or _is_double(x, weight, bias)
    wide, device, count = torch.float64 if double else torch.float32, x.device, x.numel() // width
    y = torch.empty(x.shape, dtype=out_dtype, device=device)
    invvar = torch.empty(count, dtype=wide, device=device)
    mean = None if rms else torch.empty_like(invvar)
    rows, block, warps = shapes.forward_shape(width, 8 if double else x.element_size(), rms)
    stride = _row_stride(x, width)
    unit = math.gcd(stride, 8)  # as a constant it proves the rows' alignment
    layer_norm_forward_kernel.launch(
        -(-count // rows), device, x, stride // unit, weight, bias, y, mean, invvar, count, float(eps),
        unit, width, rows, block, triton_dtype(wide), warps=warps, double=double,
    )  # fmt: skip
    return y, mean, invvar


def backward(
    dy: Tensor, saved: Tensor, mean: Optional[Tensor], invvar: Tensor, weight: Optional[Tensor], bias: Optional[Tensor],
    eps: float, rms: bool, from_output: bool, dx_dtype: torch.dtype, width: int,
) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:  # fmt: skip
    double = _is_double(dy, saved, invvar, weight, bias)
    wide, device, count = torch.float64 if double else torch.float32, dy.device, dy.numel() // width
    size = 8 if double else max(dy.element_size(), saved.element_size())
    shape = shapes.backward_shape(width, size, rms, from_output, device)
    blocks = -(-width // shape.block)
    workers = min(-(-count // shape.rows), max(1, processors(device) * shape.programs_per_processor // blocks))
    dx = torch.empty(saved.shape, dtype=dx_dtype, device=device)
    sum_bias = shape.sums_bias and bias is not None
    dweight = None if weight is None else torch.empty_like(weight)
    dbias = None if bias is None else torch.empty_like(bias)
    wanted = [grad for grad in (dweight, dbias if sum_bias else None) if grad is not None]
    partials = torch.empty((len(wanted), workers, width), dtype=wide, device=device) if wanted else None
    sums = torch.empty(2 * count, dtype=wide, device=device) if blocks > 1 else None
    dy_stride, saved_stride = _row_stride(dy, width), _row_stride(saved, width)
    unit = math.gcd(dy_stride, saved_stride, 8)
    shared = (
        dy, dy_stride // unit, saved, saved_stride // unit, None if rms or from_output else mean, invvar, weight, bias,
        sums, count, float(eps), from_output, unit, width, triton_dtype(wide),
    )  # fmt: skip
    if sums is not None:
        layer_norm_row_sums_kernel.launch(count, device, *shared, 1024 if double else 2048, warps=8, double=double)
    layer_norm_backward_kernel.launch(
        workers * blocks, device, *shared, dx, partials, rms, shape.rows, shape.block, shape.stages, sum_bias,
        warps=shape.warps, double=double,
    )  # fmt: skip
    if partials is not None:
        column_sums(partials, *wanted)
    if dbias is not None and not sum_bias:
        dbias.copy_(dy.reshape(count, width).sum(0, dtype=wide))
    return dx, dweight, dbias
