"""Norms of tensor lists."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apogee.portable.rows import Rows, set_flag
from apogee.runtime.rules import CLIP_EPS, Scalar


def row_totals(rows: Rows, factor: Scalar, *, flag: Tensor | None = None, maximum: bool = False) -> Tensor:
    """Each row's sum of squares, or its largest magnitude. The flag is set if one is inf or NaN.

    [x]: the totals are those of x * factor. [x, out]: they are those of x, and out = x * factor.
    """
    parts = []
    for xs, *outputs in rows.batches():
        x = xs.read()
        measured = x if outputs else x.scaled(factor)
        parts.append(measured.norms(math.inf) if maximum else measured.norms(2).square())
        if outputs:
            outputs[0].store(x * factor)
    totals = torch.cat(parts)
    if flag is not None:
        set_flag(flag, ~totals.isfinite().all())
    return totals


def row_norms(rows: Rows, *, order: float) -> Tensor:
    """Each row's norm of any order. No kernel has this name: it serves only the rare orders."""
    return torch.cat([xs.read().norms(order) for (xs,) in rows.batches()])


def clipping_factor(norm: Tensor, max_norm: Scalar) -> Tensor:
    return (max_norm / (norm + CLIP_EPS)).clamp(max=1.0)


def summarize(squares: Tensor, max_norm: Scalar, factor: Scalar, flag: Tensor | None) -> Tensor:
    """[the 2-norm, `factor` times what clips it to `max_norm`, 1 if the norm is inf or NaN else 0]."""
    norm = squares.sum().sqrt()
    overflow = ~norm.isfinite()
    if flag is not None:
        set_flag(flag, overflow)
    return torch.stack([norm, (clipping_factor(norm, max_norm) * factor).to(norm.dtype), overflow.to(norm.dtype)])
