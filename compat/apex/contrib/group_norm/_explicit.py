"""GroupNorm for callers that hold the statistics themselves, between the forward and the backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops import group_norm as op
from apogee._ops.checks import check_float
from apogee._ops.define import Route
from apogee._ops.group_norm.reference import arithmetic_dtype


class _WithStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        y, stats = op.norm.forward(*args)
        op.norm.save(ctx, args[:3], (y, stats), args[3:])
        ctx.mark_non_differentiable(stats)
        return y, stats

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (*op.norm.gradients(ctx, grads[:1], ctx.needs_input_grad[:3]), None, None, None)


def forward(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, silu: bool) -> Any:
    """The differentiable result, and the statistics that `backward` takes."""
    args = (x, weight, bias, int(groups), float(eps), bool(silu))
    route = op.norm.forward.route(args)
    if route is Route.PLAIN:
        return op.norm(*args), op.norm.forward(x.detach(), *args[1:])[1]
    return _WithStats.apply(*args) if route is Route.EAGER else op.norm.as_operator(*args)


def backward(dy: Tensor, stats: Tensor, x: Tensor, groups: int, weight: Any, bias: Any, silu: bool) -> Any:
    """The gradients of `x`, `weight` and `bias`. No graph is recorded."""
    op.check(x, weight, bias, groups)
    check_float("The gradient", dy, x.shape, x.device)
    check_stats(stats, x, groups)
    with torch.no_grad():
        stats = stats.flatten().to(arithmetic_dtype(x, weight, bias))
        return op.backward(dy, x, weight, bias, stats, int(groups), bool(silu), weight is not None, bias is not None)


def check_stats(stats: Tensor, x: Tensor, groups: int) -> None:
    count = 2 * x.shape[0] * groups
    if stats.numel() != count or stats.device != x.device or stats.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(
            f"The statistics must be {count} float32 values on {x.device}, "
            f"not {stats.numel()} of {stats.dtype} on {stats.device}."
        )
