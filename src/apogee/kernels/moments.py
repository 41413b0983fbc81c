"""What Adam, LAMB and NovoGrad share."""

import math
from typing import Any, Tuple

import torch
import triton
import triton.language as tl

from apogee.kernels.scalars import plus_decay, row_scalar, scalar, with_stride
from apogee.runtime.rules import MomentRule, Scalar


def _log(beta: Scalar) -> Scalar:
    if isinstance(beta, torch.Tensor):
        return beta.log()
    return math.log(beta) if beta > 0 else -math.inf


def moment_args(rule: MomentRule) -> Tuple[Any, ...]:
    """The arguments that `read_rule` takes. What float32 would spoil (1 - beta, log beta) is formed here."""
    logs = (_log(rule.beta1), _log(rule.beta2)) if rule.bias_correction else (-math.inf, -math.inf)
    step = rule.step if rule.bias_correction else 1.0
    weights = (rule.beta1, rule.grad_weight, rule.beta2, 1 - rule.beta2)
    return (*weights, *logs, step, rule.eps, *with_stride(rule.weight_decay))


@triton.jit
def _bias_correction(log_beta, step):
    """1 - beta^step. Near 1 the subtraction would cancel, so there the series takes over."""
    x = log_beta * step
    if x.dtype == tl.float64:
        correction = 1 - tl.exp(x)
    else:
        series = 1 + x * (1 / 6) * (1 + x * (1 / 7))
        series = -x * (1 + x * (1 / 2) * (1 + x * (1 / 3) * (1 + x * (1 / 4) * (1 + x * (1 / 5) * series))))
        correction = tl.where(x > -0.3, series, 1 - tl.exp(x))
    return correction


@triton.jit
def read_rule(
    beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride, row,
    FLOAT: tl.constexpr,
):  # fmt: skip
    """(beta1, grad_weight, beta2, square_weight, 1 / c1, 1 / c2, eps, decay), with c the bias corrections."""
    return (
        scalar(beta1, FLOAT),
        scalar(grad_weight, FLOAT),
        scalar(beta2, FLOAT),
        scalar(square_weight, FLOAT),
        1 / _bias_correction(scalar(log_beta1, FLOAT), scalar(step, FLOAT)),
        1 / _bias_correction(scalar(log_beta2, FLOAT), scalar(step, FLOAT)),
        scalar(eps, FLOAT),
        row_scalar(decay, row * decay_stride, FLOAT),
    )


@triton.jit
def advance_moments(grad, param, exp_avg, exp_avg_sq, rule, DECOUPLED: tl.constexpr):
    beta1, grad_weight, beta2, square_weight, _, _, _, decay = rule
    if not DECOUPLED:
        grad = plus_decay(grad, decay, param)
    return beta1 * exp_avg + grad_weight * grad, beta2 * exp_avg_sq + square_weight * grad * grad


@triton.jit
def direction(param, exp_avg, exp_avg_sq, rule, DECOUPLED: tl.constexpr):
    _, _, _, _, unbias1, unbias2, eps, decay = rule
    update = exp_avg * unbias1 / (tl.sqrt(exp_avg_sq * unbias2) + eps)
    if DECOUPLED:
        update = plus_decay(update, decay, param)
    return update
