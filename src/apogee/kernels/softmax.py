"""Scaled softmax, plain, masked or causal.

A tile is ROWS queries of one matrix by BLOCK keys. With LOOP, rows are too long for the registers and are read twice.
The number of keys arrives in UNITs, which proves the alignment of rows without a variant for each length.
"""

import functools
import math
from typing import Optional, Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apogee.kernels.cross_entropy import exp
from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.scalars import scalar
from apogee.kernels.sizing import power_of_two

_LEAST_BLOCK = 32
_LEAST_TILE = 1024
_LONGEST_ROW_BYTES = 32768  # that one program holds
_LOOP_BLOCK = 4096
_BYTES_PER_THREAD = 64  # of all inputs together
_MOST_WARPS = 16


@triton.jit
def _tile(queries, keys, CAUSAL: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr):
    """This program's matrix and queries, the offsets of their rows, and how many keys to read and write in each."""
    tiles = tl.cdiv(queries, ROWS)
    matrix = tl.program_id(0) // tiles
    query = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    written = tl.where(query < queries, keys // UNIT, 0)
    if CAUSAL:
        read = tl.minimum(query // UNIT + 1, written)  # whole units, so that the loads stay wide
    else:
        read = written
    return matrix, query, (matrix.to(tl.int64) * queries + query) * keys, read * UNIT, written * UNIT


@triton.jit
def _in_view(columns, query, read, CAUSAL: tl.constexpr):
    if CAUSAL:
        seen = columns <= query
    else:
        seen = columns < read
    return seen


@triton.jit
def _scores(x_ptr, mask_ptr, mask_rows, columns, query, read, scale, CAUSAL: tl.constexpr):
    """The scaled scores, -inf where hidden, and which are visible."""
    x = tl.load(x_ptr + columns, columns < read).to(scale.dtype)
    if mask_ptr is None:
        seen = _in_view(columns, query, read, CAUSAL)
    else:
        seen = tl.load(mask_ptr + mask_rows + columns, columns < read, 1) == 0
    return tl.where(seen, x * scale, -float("inf")), seen


@triton.jit
def _whole_rows(x_ptr, p_ptr, mask_ptr, mask_rows, columns, query, read, written, scale, CAUSAL: tl.constexpr):
    scores, seen = _scores(x_ptr, mask_ptr, mask_rows, columns, query, read, scale, CAUSAL)
    weights = exp(scores - tl.max(scores, 1, keep_dims=True))
    total = tl.sum(weights, 1, keep_dims=True)
    p = weights * (1 / total)
    if scores.shape[0] > 1:
        p = tl.where(seen, p, 0.0)
    elif tl.sum(total) != tl.sum(total):
        # Hidden keys are zero already unless the sum is NaN. Finding them again spares the other rows' registers.
        _, seen_again = _scores(x_ptr, mask_ptr, mask_rows, columns, query, read, scale, CAUSAL)
        p = tl.where(seen_again, p, 0.0)
    tl.store(p_ptr + columns, p.to(p_ptr.dtype.element_ty), columns < written)


@Kernel
def softmax_forward_kernel(
    x_ptr, p_ptr, mask_ptr, batch_stride, head_stride, query_stride, heads, queries, key_units, scale,
    CAUSAL: tl.constexpr, FLOAT: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    LOOP: tl.constexpr,
):  # fmt: skip
    keys, lanes, factor = key_units * UNIT, tl.arange(0, BLOCK)[None, :], scalar(scale, FLOAT)
    matrix, query, rows, read, written = _tile(queries, keys, CAUSAL, UNIT, ROWS)
    mask_rows = (matrix // heads).to(tl.int64) * batch_stride + (matrix % heads).to(tl.int64) * head_stride
    mask_rows = (mask_rows + query.to(tl.int64) * query_stride) * UNIT
    if LOOP:
        top, total = tl.full((ROWS, 1), -float("inf"), FLOAT), tl.zeros((ROWS, 1), FLOAT)
        for start in range(0, tl.max(read), BLOCK):
            scores, _ = _scores(x_ptr + rows, mask_ptr, mask_rows, start + lanes, query, read, factor, CAUSAL)
            higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            shift = tl.where(higher == -float("inf"), 0.0, higher)  # nothing was visible so far
            total = total * exp(top - shift) + tl.sum(exp(scores - shift), 1, keep_dims=True)
            top = higher
        for start in range(0, keys, BLOCK):
            columns = start + lanes
            scores, seen = _scores(x_ptr + rows, mask_ptr, mask_rows, columns, query, read, factor, CAUSAL)
            p = tl.where(seen, exp(scores - top) * (1 / total), 0.0)
            tl.store(p_ptr + rows + columns, p.to(p_ptr.dtype.element_ty), columns < written)
    elif CAUSAL and ROWS == 1:
        # Arithmetic on hidden keys would outlast the memory traffic, so early rows take a tile of half the size.
        if tl.max(read) <= BLOCK // 2:
            early = tl.arange(0, BLOCK // 2)[None, :]
            _whole_rows(x_ptr + rows, p_ptr + rows, mask_ptr, mask_rows, early, query, read, written, factor, CAUSAL)
            late = BLOCK // 2 + early
            tl.store(p_ptr + rows + late, tl.zeros(late.shape, p_ptr.dtype.element_ty), late < written)
        else:
            _whole_rows(x_ptr + rows, p_ptr + rows, mask_ptr, mask_rows, lanes, query, read, written, factor, CAUSAL)
    else:
        _whole_rows(x_ptr + rows, p_ptr + rows, mask_ptr, mask_rows, lanes, query, read, written, factor, CAUSAL)


@triton.jit
def _backward_terms(dy_ptr, p_ptr, columns, query, read, CAUSAL: tl.constexpr, FLOAT: tl.constexpr):
    """dy, p, which of them count, and each row's sum of their products."""
    dy, p = tl.load(dy_ptr + columns, columns < read).to(FLOAT), tl.load(p_ptr + columns, columns < read).to(FLOAT)
    seen = _in_view(columns, query, read, CAUSAL)
    return dy, p, seen, tl.sum(tl.where(seen, dy * p, 0.0), 1, keep_dims=True)


@Kernel
def softmax_backward_kernel(
    dy_ptr, p_ptr, dx_ptr, queries, key_units, scale,
    CAUSAL: tl.constexpr, FLOAT: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    LOOP: tl.constexpr,
):  # fmt: skip
    keys, lanes = key_units * UNIT, tl.arange(0, BLOCK)[None, :]
    _, query, rows, read, written = _tile(queries, keys, CAUSAL, UNIT, ROWS)
    if LOOP:
        total = tl.zeros((ROWS, 1), FLOAT)
        for start in range(0, tl.max(read), BLOCK):
            total += _backward_terms(dy_ptr + rows, p_ptr + rows, start + lanes, query, read, CAUSAL, FLOAT)[3]
    for start in range(0, keys if LOOP else BLOCK, BLOCK):
        columns = start + lanes
        dy, p, seen, dot = _backward_terms(dy_ptr + rows, p_ptr + rows, columns, query, read, CAUSAL, FLOAT)
        if LOOP:
            dot = total
        dx = tl.where(seen, p * (dy - dot) * scalar(scale, FLOAT), 0.0)
        tl.store(dx_ptr + rows + columns, dx.to(dx_ptr.dtype.element_ty), columns < written)


def _launch(kernel: Kernel, x: Tensor, args: tuple, scale: float, causal: bool, unit: int, *inputs: Tensor) -> None:
    queries, keys = x.shape[-2:]
    size = max(tensor.element_size() for tensor in inputs)
    loop = keys * size > _LONGEST_ROW_BYTES
    block = _LOOP_BLOCK if loop else max(power_of_two(keys), _LEAST_BLOCK)
    tile = max(block, _LEAST_TILE)
    per_thread = _BYTES_PER_THREAD // (size * len(inputs))
    if causal and block > _LEAST_TILE:
        per_thread = min(per_thread, 16)  # more threads hide the wait for rows of uneven length
    if unit * size < 16:
        per_thread = min(per_thread, 8)  # narrow loads take more registers
    rows, double = tile // block, size == 8
    kernel.launch(
        x.numel() // (queries * keys) * -(-queries // rows), x.device, *args, queries, keys // unit, scale,
        causal, triton_dtype(torch.float64 if double else torch.float32), unit, rows, block, loop,
        warps=min(tile // (32 * per_thread), _MOST_WARPS), double=double,
    )  # fmt: skip


def _mask_rows(mask: Tensor, keys: int) -> Tuple[Tensor, Tuple[int, ...]]:
    """The mask with dense rows, and its strides by batch, head and query."""
    if mask.shape[3] != keys or mask.stride(3) != 1:
        mask = mask.expand(-1, -1, -1, keys).contiguous()
    return mask, tuple(0 if size == 1 else step for size, step in zip(mask.shape[:3], mask.stride()))


def forward(x: Tensor, mask: Optional[Tensor], scale: float, causal: bool) -> Tensor:
    x, keys = x.contiguous(), x.shape[-1]
    p = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    mask, strides = (None, (0, 0, 0)) if mask is None else _mask_rows(mask, keys)
    unit = functools.reduce(math.gcd, strides, math.gcd(keys, 8))
    args = (x, p, mask, *(step // unit for step in strides), x.shape[-3])
    _launch(softmax_forward_kernel, x, args, scale, causal, unit, x)
    return p


def backward(dy: Tensor, p: Tensor, scale: float, causal: bool) -> Tensor:
    dy, p = dy.contiguous(), p.contiguous()
    dx = torch.empty(dy.shape, dtype=dy.dtype, device=dy.device)
    _launch(softmax_backward_kernel, dy, (dy, p, dx), scale, causal, math.gcd(dy.shape[-1], 8), dy, p)
    return dx
