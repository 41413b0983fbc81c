"""LAMB."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.portable.batch import Batch
from apogee.portable.moments import advance_moments, direction
from apogee.portable.rows import Column, Rows, set_flag
from apogee.runtime.rules import GradControl, LambRule, MomentRule, PerTensor, Scalar


def update(rows: Rows, rule: MomentRule, lamb: LambRule, control: GradControl, *, flag: Tensor | None = None) -> None:
    """[grad, param, exp_avg, exp_avg_sq], and optionally copies. The flag is set if a norm is inf or NaN."""
    scale = control.scale * _clipping(lamb)
    for columns in rows.batches(control.skip):
        param = columns[1].edit()
        change = _advance(columns, param, rule, scale)
        param_norms, update_norms = param.norms(2), change.norms(2)
        ratios = trust_ratios(param_norms, update_norms, rule.uniform_decay, lamb.always_adapt)
        _add_change(columns, param, change, Batch(list((ratios * -rule.lr).to(ratios.dtype).unbind()), change.foreach))
        if flag is not None:
            set_flag(flag, ~(param_norms + update_norms).isfinite().all())


def measure(
    rows: Rows, rule: MomentRule, lamb: LambRule, control: GradControl, *, flag: Tensor | None = None
) -> Tensor:
    """The first half of `update`. Returns the sums of squares of the parameters and of the updates, as [2, rows]."""
    scale, parts = control.scale * _clipping(lamb), []
    for columns in rows.batches(control.skip):
        param = columns[1].read()
        change = _advance(columns, param, rule, scale, store=_stores_early(columns, param))
        parts.append(torch.stack([param.norms(2), change.norms(2)]))
    squares = torch.cat(parts, 1).square() if parts else rows.zeros(2)
    if flag is not None:
        set_flag(flag, ~squares.isfinite().all())
    return squares


def move(rows: Rows, rule: MomentRule, lamb: LambRule, control: GradControl, squares: PerTensor) -> None:
    """The second half, with the `squares` of whole tensors."""
    scale, decay = control.scale * _clipping(lamb), rule.uniform_decay
    param_norms, update_norms = squares.values.sqrt().unbind()
    rates = PerTensor(trust_ratios(param_norms, update_norms, decay, lamb.always_adapt) * -rule.lr)
    for columns in rows.batches(control.skip):
        param = columns[1].edit()
        if _stores_early(columns, param):
            change = direction(param, columns[2].read(), columns[3].read(), rule, decay)
        else:
            change = _advance(columns, param, rule, scale)
        _add_change(columns, param, change, columns[1].pick(rates))


def write_updates(rows: Rows, rule: MomentRule, lamb: LambRule) -> None:
    """[grad, param, exp_avg, exp_avg_sq, update]: advance the moments and store the update, before the trust ratio."""
    for columns in rows.batches():
        columns[4].store(_advance(columns, columns[1].read(), rule, _clipping(lamb)))


def trust_ratios(param_norms: Tensor, update_norms: Tensor, decay: Scalar, always_adapt: bool) -> Tensor:
    adapts = (param_norms != 0) & (update_norms != 0) & (always_adapt or decay != 0)
    return torch.where(adapts, param_norms / update_norms, torch.ones_like(param_norms))


def _stores_early(columns: list[Column], param: Batch) -> bool:
    """Moments that would lose bits in storage are kept back until the second half."""
    return columns[2].dtype is columns[3].dtype is param.tensors[0].dtype


def _add_change(columns: list[Column], param: Batch, change: Batch, rates: Batch) -> None:
    param.add_(change.mul_(rates))
    for column in (columns[1], *columns[4:]):
        column.store(param)


def _advance(columns: list[Column], param: Batch, rule: MomentRule, scale: Scalar, store: bool = True) -> Batch:
    grads, _, exp_avgs, exp_avg_sqs = columns[:4]
    exp_avg, exp_avg_sq = (column.edit() if store else column.copy() for column in (exp_avgs, exp_avg_sqs))
    decay = grads.pick(rule.weight_decay)
    advance_moments(grads.read().scaled(scale), param, exp_avg, exp_avg_sq, rule, decay)
    if store:
        exp_avgs.store(exp_avg)
        exp_avg_sqs.store(exp_avg_sq)
    return direction(param, exp_avg, exp_avg_sq, rule, decay)


def _clipping(lamb: LambRule) -> Scalar:
    clips = (lamb.grad_norm > lamb.max_grad_norm) & (lamb.max_grad_norm > 0)
    if not isinstance(clips, Tensor):
        return lamb.max_grad_norm / lamb.grad_norm if clips else 1.0
    return torch.as_tensor(lamb.max_grad_norm / lamb.grad_norm).masked_fill(~clips, 1.0)
