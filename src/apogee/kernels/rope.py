"""Rotary embedding. A program turns ROWS heads that share a position, and so one row of each table."""

import functools
import math
import os
from typing import Optional, Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.scalars import scalar
from apogee.kernels.sizing import power_of_two

_TILE_BYTES = 4096
_WARPS = 2
_NATIVE = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _packed_position(token, bounds_ptr, bounds):
    """The token's position in its sequence, and whether it is in one."""
    first, last = tl.load(bounds_ptr), tl.load(bounds_ptr + bounds - 1)
    starts = tl.zeros((64,), first.dtype) + first
    for offset in range(0, bounds, 64):
        found = tl.load(bounds_ptr + tl.minimum(offset + tl.arange(0, 64), bounds - 1))
        starts = tl.where(found <= token, tl.maximum(starts, found), starts)
    return token - tl.max(starts), (first <= token) & (token < last)


@triton.jit
def _table(ptr, present, t):
    return tl.load(ptr, present, float("nan")).to(t.dtype)


@triton.jit
def _product(values, table, zero):
    """Rounded to the dtype of `values`. Adding a -0.0 that the compiler cannot see keeps it from fusing the sum."""
    return tl.fma(values.to(zero.dtype), table.to(zero.dtype), zero).to(values.dtype).to(zero.dtype)


@Kernel
def rope_kernel(
    t_ptr, position_stride, batch_stride, head_stride, out_ptr, out_position_stride, out_batch_stride,
    cos_ptr, sin_ptr, table_length, bounds_ptr, bounds, heads, count, negative_zero,
    ADJOINT: tl.constexpr, FLOAT: tl.constexpr, UNIT: tl.constexpr, FEATURES: tl.constexpr, PARTS: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, TAIL_BLOCK: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(count, ROWS)
    part, tile = tl.program_id(0) % PARTS * (2 * HALF), tl.program_id(0) // PARTS
    token = (tile // tiles).to(tl.int64)
    rows, lanes = tile % tiles * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    batch, head = (rows // heads).to(tl.int64), (rows % heads).to(tl.int64)
    t_ptr += (token * position_stride + batch * batch_stride + head * head_stride) * UNIT + part
    out_ptr += (token * out_position_stride + batch * out_batch_stride + head) * FEATURES + part
    present = (rows < count) & (lanes < HALF)
    first, second = tl.load(t_ptr + lanes, present), tl.load(t_ptr + HALF + lanes, present)

    position = token
    if bounds_ptr is not None:
        position, inside = _packed_position(token, bounds_ptr, bounds)
    # In the shape of the tile, so that no values have to pass between threads.
    entries = tl.broadcast_to(position * (PARTS * 2 * HALF) + part + lanes, (ROWS, BLOCK))
    listed = (lanes < HALF) & (position >= 0) & (position < table_length)
    cos_first, cos_second = _table(cos_ptr + entries, listed, first), _table(cos_ptr + HALF + entries, listed, first)
    sin_first, sin_second = _table(sin_ptr + entries, listed, first), _table(sin_ptr + HALF + entries, listed, first)
    zero = scalar(negative_zero, FLOAT)
    if ADJOINT:
        new_first = _product(first, cos_first, zero) + _product(second, sin_second, zero)
        new_second = _product(second, cos_second, zero) - _product(first, sin_first, zero)
    else:
        new_first = _product(first, cos_first, zero) - _product(second, sin_first, zero)
        new_second = _product(second, cos_second, zero) + _product(first, sin_second, zero)
    new_first, new_second = new_first.to(first.dtype), new_second.to(first.dtype)
    if bounds_ptr is not None:
        new_first, new_second = tl.where(inside, new_first, first), tl.where(inside, new_second, second)

    if PARTS * 2 * HALF < FEATURES:
        tail = 2 * HALF + tl.arange(0, TAIL_BLOCK)[None, :]
        kept = (rows < count) & (tail < FEATURES)
        tl.store(out_ptr + tail, tl.load(t_ptr + tail, kept), kept)
    tl.store(out_ptr + lanes, new_first, present)
    tl.store(out_ptr + HALF + lanes, new_second, present)


def _by_position(values: Tuple[int, ...], image: bool, absent: int) -> Tuple[int, ...]:
    """Sizes or strides in the order position, batch, head."""
    if len(values) == 3:
        return values[0], absent, values[1]
    return (values[1], values[0], values[2]) if image else values[:3]


def rotate(
    t: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Optional[Tensor], image: bool, transposed: bool, adjoint: bool
) -> Tensor:
    t = t if t.stride(-1) == 1 else t.contiguous()
    positions, batch, heads = sizes = _by_position(tuple(t.shape), image, 1)
    strides = [0 if size == 1 else step for size, step in zip(sizes, _by_position(t.stride(), image, 0))]
    unit = functools.reduce(math.gcd, strides, 8)  # as a constant it proves the rows' alignment
    features, parts = t.shape[-1], 2 if image else 1
    if transposed:
        out = t.new_empty_strided(t.shape, (heads * features, positions * heads * features, features, 1))
    else:
        out = t.new_empty(t.shape)
    out_strides = (heads, positions * heads) if image or transposed else (batch * heads, heads)
    half = cos.shape[3] // (2 * parts)
    block, tail_block = power_of_two(half), power_of_two(features - cos.shape[3])
    rows = max(1, _TILE_BYTES // (t.element_size() * max(2 * block, tail_block)))
    # The GPU's 16-bit arithmetic rounds as the formula asks. The interpreter has none for bfloat16.
    arithmetic = (
        _NATIVE[t.dtype] if t.dtype in _NATIVE and os.environ.get("TRITON_INTERPRET") != "1" else triton_dtype(t.dtype)
    )
    bounds = (None, 0) if cu_seqlens is None else (cu_seqlens.contiguous(), cu_seqlens.shape[0])
    rope_kernel.launch(
        positions * -(-batch * heads // rows) * parts, t.device, t, *(step // unit for step in strides),
        out, *out_strides, cos.contiguous(), sin.contiguous(), cos.shape[0], *bounds, heads, batch * heads, -0.0,
        adjoint, arithmetic, unit, features, parts, half, rows, block, tail_block, warps=_WARPS,
    )  # fmt: skip
    return out
