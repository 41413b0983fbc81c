"""Stochastic rounding to bfloat16, from the same bits as in `portable/rounding.py`."""

from typing import Any, Optional, Tuple

import torch
import triton
import triton.language as tl

from apogee.kernels.scalars import row_scalar, scalar
from apogee.kernels.table import store
from apogee.runtime.rules import DRAW_FACTOR, MIX_FACTORS, Dither

_FIRST_MIX, _SECOND_MIX, _NEXT_DRAW = map(tl.constexpr, (*MIX_FACTORS, DRAW_FACTOR))


def dither_args(dither: Optional[Dither]) -> Tuple[Any, Any]:
    """The two arguments that `row_key` takes."""
    if dither is None:
        return None, None
    return dither.labels.values, dither.step if isinstance(dither.step, torch.Tensor) else int(dither.step)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * _FIRST_MIX
    bits = (bits ^ (bits >> 15)) * _SECOND_MIX
    return bits ^ (bits >> 15)


@triton.jit
def row_key(labels_ptr, step, row):
    """What sets this row and this step apart."""
    return _mix(_mix(row_scalar(labels_ptr, row, tl.uint32)) + scalar(step, tl.int32).to(tl.uint32))


@triton.jit
def store_dithered(column, tile, values, key, DRAW: tl.constexpr, MASKED: tl.constexpr):
    """As `store`, which rounds to nearest if `key` is None. Each result of an element has its own DRAW."""
    if key is not None and column.dtype.element_ty == tl.bfloat16:
        values = values.to(tl.float32)
        bits = _mix(key + tile[1].to(tl.uint32) + tile[2].to(tl.uint32))
        for _ in tl.static_range(DRAW):
            bits *= _NEXT_DRAW
        dithered = (values.to(tl.uint32, bitcast=True) + (bits >> 16)) >> 16
        values = tl.where(values != values, 0x7FC0, dithered).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    store(column, tile, values, MASKED)
