"""Apex's extension for GroupNorm. `passes` chose among its kernels, and has no effect here."""

from __future__ import annotations

import enum

import torch
from torch import Tensor

from apogee.ops import group_norm as _ops


class Algo(enum.IntEnum):
    OnePass = 0
    TwoPass = 1


OnePass, TwoPass = Algo.OnePass, Algo.TwoPass


def forward(x: Tensor, G: int, w: Tensor, b: Tensor, eps: float, passes: int, with_swish: bool = False) -> list[Tensor]:
    """The result, and the statistics that `backward` takes."""
    with torch.no_grad():
        return list(_ops.forward_with_stats(x, int(G), w, b, float(eps), bool(with_swish)))


def backward(
    dy: Tensor, sums: Tensor, x: Tensor, G: int, w: Tensor, b: Tensor, eps: float, passes: int, with_swish: bool = False
) -> list[Tensor | None]:
    """The gradients of `x`, `w` and `b`."""
    return list(_ops.backward_from_stats(dy, sums, x, int(G), w, b, bool(with_swish)))
