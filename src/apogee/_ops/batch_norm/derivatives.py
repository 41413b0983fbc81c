"""Batch norm's derivatives. Kernels give only the first in reverse; all others come from the formula.

Torch's own operator takes the batch's statistics for constants in its third derivative, and in forward over forward.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apogee._ops.batch_norm import reference, steps
from apogee._runtime.versions import TORCH

ALONE = "this rank alone"  # in place of a process group


class _Sum(torch.autograd.Function):
    """The sum over the ranks, which is its own derivative in both modes."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        if TORCH < (2, 0):  # the context comes first, and `setup_context` is unknown
            _Sum.setup_context(arguments[0], arguments[1:], None)
        part, group = arguments[-2:]
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Sum.apply(tangent, ctx.group)

    @staticmethod
    def vmap(info: Any, in_dims: Any, part: Tensor, group: Any) -> tuple[Tensor, int]:
        return _Sum.apply(part, group), in_dims[0]


def sum_over(group: Any, part: Tensor) -> Tensor:
    return part if group is ALONE else _Sum.apply(part, group)


def statistics(x: Tensor, total: Tensor | int, group: Any) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of the group's `total` values for each channel, as functions of `x`."""
    mean = sum_over(group, reference.channel_sums(x)) / total
    return mean, sum_over(group, reference.channel_sums(reference.centered(x, mean).square())) / total


def _gradients(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, counts: Tensor, *known: Tensor) -> tuple[Any, ...]:
    """Of the input, the weight and the bias. `known` are the mean and the inverse deviation."""
    if torch.is_grad_enabled():
        mean, variance = statistics(x, counts.sum().clamp(min=1), ctx.group)
        known = (mean, (variance + ctx.eps).rsqrt())
    plain, weighted, weight_grad, bias_grad = steps.gradient_sums(grad, x, known[0], known[1], weight)
    if not ctx.needs_input_grad[0]:
        return None, weight_grad, bias_grad
    plain, weighted = sum_over(ctx.group, torch.stack([plain, weighted]))
    return steps.input_gradient(grad, x, *known, weight, plain, weighted, counts), weight_grad, bias_grad


class Normalize(torch.autograd.Function):
    """Normalizes by given statistics, and differentiates them as those of the group's batch."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inv_std: Tensor, counts: Tensor, eps: float,
        group: Any,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(x, weight, counts, mean, inv_std)
        ctx.eps, ctx.group = eps, group
        return steps.normalize(x, mean, inv_std, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, grad, *ctx.saved_tensors), *[None] * 5)


class HigherOrders(torch.autograd.Function):
    """Hands on `y`, the result of torch's operator. That keeps its own backward, unless a graph is made of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, y: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.group = eps, ALONE
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, None, None, grad, None
        x, weight = ctx.saved_tensors
        counts = torch.full((1,), reference.values_per_channel(x), device=x.device)
        grads = _gradients(ctx, grad, x, steps.vector(x, weight, 1.0), counts)
        return (*(each if needed else None for each, needed in zip(grads, ctx.needs_input_grad)), None, None)
