"""NovoGrad."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.portable.moments import bias_correction
from apogee.portable.rows import Rows
from apogee.runtime.rules import MomentRule, PerTensor, Scalar


def blend_norms(running: Tensor, totals: Tensor, beta2: Scalar, maximum: bool) -> Tensor:
    """The new running norms, from this step's largest magnitudes or sums of squares."""
    totals = totals.to(torch.promote_types(running.dtype, totals.dtype))
    if maximum:
        return beta2 * running + (1 - beta2) * totals
    return (beta2 * running.square() + (1 - beta2) * totals).sqrt()


def update(rows: Rows, rule: MomentRule, norms: PerTensor) -> None:
    """[grad, param, exp_avg], with the running norm of each gradient."""
    inverses = PerTensor(1 / (norms.values / bias_correction(rule.beta2, rule) ** 0.5 + rule.eps))
    step_size, decay = rule.lr / bias_correction(rule.beta1, rule), rule.uniform_decay
    for grads, params, exp_avgs in rows.batches():
        grad, param, exp_avg, inverse = grads.read(), params.edit(), exp_avgs.edit(), grads.pick(inverses)
        if rule.decoupled:
            exp_avg.mul_(rule.beta1).add_(grad, rule.grad_weight)
            param.mul_(1 - rule.lr * decay).add_(exp_avg * inverse, -step_size)
        else:
            exp_avg.mul_(rule.beta1).add_((grad * inverse).plus(param, decay), rule.grad_weight)
            param.add_(exp_avg, -step_size)
        params.store(param)
        exp_avgs.store(exp_avg)
