"""Apex's extension for GroupNorm. `passes` chose among its kernels, and has no effect here."""

from __future__ import annotations

import enum

import torch
from torch import Tensor

from apex.contrib.group_norm import _explicit


class Algo(enum.IntEnum):
    OnePass = 0
    TwoPass = 1


OnePass, TwoPass = Algo.OnePass, Algo.TwoPass


def forward(x: Tensor, G: int, w: Tensor, b: Tensor, eps: float, passes: int, with_swish: bool = False) -> list[Tensor]:
    """The result, and the statistics that `backward` takes."""
    with torch.no_grad():
        return list(_explicit.forward(x, G, w, b, eps, with_swish))


def backward(
    dy: Tensor, sums: Tensor, x: Tensor, G: int, w: Tensor, b: Tensor, eps: float, passes: int, with_swish: bool = False
) -> list[Tensor | None]:
    """The gradients of `x`, `w` and `b`."""
    return list(_explicit.backward(dy, sums, x, G, w, b, with_swish))
