"""Apex's extension with the steps of batch norm. Nothing here communicates, and nothing is differentiable."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from apogee._ops.batch_norm import reference as _formulas
from apogee._ops.batch_norm import steps as _steps


def _operands(
    last: bool, input: Tensor, alike: Tensor | None, weight: Tensor | None, **vectors: Tensor | None
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The input, the weight and the other vectors as the steps take them. `alike` must have the input's shape."""
    _steps.check(input, last, alike, weight=weight, **vectors)
    x = _steps.channels_second(input, last)
    return x, _steps.vector(x, weight, 1.0), [_steps.vector(x, given) for given in vectors.values()]


@torch.no_grad()
def _mean_var(last: bool, input: Tensor) -> list[Tensor]:
    _steps.check(input, last)
    return list(_steps.statistics(_steps.channels_second(input, last)))


@torch.no_grad()
def welford_parallel(means: Tensor, biased_vars: Tensor, count: Tensor, eps: float) -> list[Tensor]:
    mean, variance, total = _formulas.merge(means, biased_vars, count.to(means.device).flatten())
    return [mean, _formulas.unbiased(variance, total), (variance + eps).rsqrt()]


@torch.no_grad()
def _forward(
    last: bool,
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
    fuse_relu: bool,
) -> Tensor:
    x, weight, (mean, inv_std, shift) = _operands(last, input, z, weight, mean=mean, inv_std=inv_std, shift=shift)
    return _steps.add_and_rectify(_steps.normalize(x, mean, inv_std, weight, shift).reshape(input.shape), z, fuse_relu)


def batchnorm_forward(
    input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, shift: Tensor | None
) -> Tensor:
    return _forward(False, input, None, mean, inv_std, weight, shift, False)


@torch.no_grad()
def _reduce(
    last: bool, grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None
) -> list[Tensor]:
    x, wide_weight, (mean, inv_std) = _operands(last, input, grad_output, weight, mean=mean, inv_std=inv_std)
    sums = _steps.gradient_sums(_steps.channels_second(grad_output, last), x, mean, inv_std, wide_weight)
    return [*sums[:2], *(grad if weight is None else grad.to(weight.dtype) for grad in sums[2:])]


@torch.no_grad()
def _backward(
    last: bool,
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    vectors = dict(mean=mean, inv_std=inv_std, sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu)
    x, weight, (mean, inv_std, *sums) = _operands(last, input, grad_output, weight, **vectors)
    grad, counts = _steps.channels_second(grad_output, last), count.to(x.device, torch.int32).flatten().contiguous()
    return _steps.input_gradient(grad, x, mean, inv_std, weight, *sums, counts).reshape(input.shape)


@torch.no_grad()
def relu_bw_c_last(
    grad_output: Tensor,
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
) -> Tensor:
    return grad_output.masked_fill(_forward(True, input, z, mean, inv_std, weight, shift, False) <= 0, 0)


welford_mean_var, welford_mean_var_c_last = partial(_mean_var, False), partial(_mean_var, True)
batchnorm_forward_c_last = partial(_forward, True)
reduce_bn, reduce_bn_c_last = partial(_reduce, False), partial(_reduce, True)
batchnorm_backward, batchnorm_backward_c_last = partial(_backward, False), partial(_backward, True)
