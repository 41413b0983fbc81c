"""What Adam, LAMB and NovoGrad share."""

from __future__ import annotations

from apogee.portable.batch import Batch, Operand, factor_is
from apogee.runtime.rules import MomentRule, Scalar


def bias_correction(beta: Scalar, rule: MomentRule) -> Scalar:
    """1 - beta^step."""
    return 1 - beta**rule.step if rule.bias_correction else 1.0


def advance_moments(
    grad: Batch, param: Batch, exp_avg: Batch, exp_avg_sq: Batch, rule: MomentRule, decay: Operand
) -> None:
    if not rule.decoupled:
        grad = grad.plus(param, decay)
    exp_avg.mul_(rule.beta1).add_(grad, rule.grad_weight)
    exp_avg_sq.mul_(rule.beta2).add_square_(grad, 1 - rule.beta2)


def direction(param: Batch, exp_avg: Batch, exp_avg_sq: Batch, rule: MomentRule, decay: Operand) -> Batch:
    """(m / c1) / (sqrt(v / c2) + eps), plus the decoupled decay."""
    root = bias_correction(rule.beta2, rule) ** 0.5
    update = (exp_avg / exp_avg_sq.sqrt_plus(rule.eps * root)).mul_(root / bias_correction(rule.beta1, rule))
    return update.add_(param, decay) if rule.decoupled and not factor_is(decay, 0) else update
