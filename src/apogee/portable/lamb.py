"""LAMB."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.portable.batch import Batch
from apogee.portable.moments import advance_moments, direction
from apogee.portable.rows import Column, Rows, set_flag
from apogee.runtime.rules import GradControl, LambRule, MomentRule, Scalar


def update(rows: Rows, rule: MomentRule, lamb: LambRule, control: GradControl, *, flag: Tensor | None = None) -> None:
    """[grad, param, exp_avg, exp_avg_sq], and optionally copies. The flag is set if a norm is inf or NaN."""
    scale = control.scale * _clipping(lamb)
    for columns in rows.batches(control.skip):
        params = columns[1]
        param = params.edit()
        change = _advance(columns, param, rule, scale)
        param_norms, update_norms = param.norms(2), change.norms(2)
        ratios = trust_ratios(param_norms, update_norms, rule.uniform_decay, lamb.always_adapt)
        param.add_(change.mul_(Batch(list((ratios * -rule.lr).to(ratios.dtype).unbind()), change.foreach)))
        for column in (params, *columns[4:]):
            column.store(param)
        if flag is not None:
            set_flag(flag, ~(param_norms + update_norms).isfinite().all())


def write_updates(rows: Rows, rule: MomentRule, lamb: LambRule) -> None:
    """[grad, param, exp_avg, exp_avg_sq, update]: advance the moments and store the update, before the trust ratio."""
    for columns in rows.batches():
        columns[4].store(_advance(columns, columns[1].read(), rule, _clipping(lamb)))


def trust_ratios(param_norms: Tensor, update_norms: Tensor, decay: Scalar, always_adapt: bool) -> Tensor:
    adapts = (param_norms != 0) & (update_norms != 0) & (always_adapt or decay != 0)
    return torch.where(adapts, param_norms / update_norms, torch.ones_like(param_norms))


def _advance(columns: list[Column], param: Batch, rule: MomentRule, scale: Scalar) -> Batch:
    grads, _, exp_avgs, exp_avg_sqs = columns[:4]
    exp_avg, exp_avg_sq, decay = exp_avgs.edit(), exp_avg_sqs.edit(), grads.pick(rule.weight_decay)
    advance_moments(grads.read().scaled(scale), param, exp_avg, exp_avg_sq, rule, decay)
    exp_avgs.store(exp_avg)
    exp_avg_sqs.store(exp_avg_sq)
    return direction(param, exp_avg, exp_avg_sq, rule, decay)


def _clipping(lamb: LambRule) -> Scalar:
    clips = (lamb.grad_norm > lamb.max_grad_norm) & (lamb.max_grad_norm > 0)
    if not isinstance(clips, Tensor):
        return lamb.max_grad_norm / lamb.grad_norm if clips else 1.0
    return torch.as_tensor(lamb.max_grad_norm / lamb.grad_norm).masked_fill(~clips, 1.0)
