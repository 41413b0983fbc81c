"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee.portable.batch import Batch
from apogee.portable.moments import advance_moments, bias_correction
from apogee.portable.rounding import store_dithered
from apogee.portable.rows import Rows
from apogee.runtime.rules import Dither, GradControl, MomentRule
from apogee.runtime.tensors import is_plain
from apogee.runtime.versions import TORCH


def update(rows: Rows, rule: MomentRule, control: GradControl, dither: Dither | None = None) -> None:
    """[grad, param, exp_avg, exp_avg_sq], and optionally a list that receives copies of the new parameters."""
    for grads, *columns in rows.batches(control.skip):
        grad = grads.read().scaled(control.scale)
        if grad.foreach and _aten_serves(rule, control, grad.tensors[0]):
            # It honours the skip flag itself, so it may work on the tensors in place.
            results = [column.read() for column in columns[:3]]
            _update_with_aten(grad, results, rule, grads.skip)
        else:
            results = [column.edit() for column in columns[:3]]
            _update(grad, results, rule)
        store_dithered(columns[:3], results, dither)
        for copies in columns[3:]:
            copies.store(results[0])
        if control.write_back:
            grads.store(grad)


def _update(grad: Batch, operands: list[Batch], rule: MomentRule) -> None:
    param, exp_avg, exp_avg_sq = operands
    decay = rule.uniform_decay
    advance_moments(grad, param, exp_avg, exp_avg_sq, rule, decay)
    root = bias_correction(rule.beta2, rule) ** 0.5
    if rule.decoupled:
        param.mul_(1 - rule.lr * decay)
    step_size = rule.lr * root / bias_correction(rule.beta1, rule)
    param.add_quotient_(exp_avg, exp_avg_sq.sqrt_plus(rule.eps * root), -step_size)


def _aten_serves(rule: MomentRule, control: GradControl, grad: Tensor) -> bool:
    numbers = all(isinstance(x, float) for x in (rule.beta1, rule.beta2, rule.eps, rule.weight_decay))
    lr_fits = isinstance(rule.lr, float) or (rule.lr.is_cuda and grad.dtype is torch.float32)
    skip_fits = control.skip is None or is_plain(control.skip)
    return TORCH >= (2, 4) and rule.bias_correction and numbers and lr_fits and skip_fits and is_plain(grad)


def _update_with_aten(grad: Batch, operands: list[Batch], rule: MomentRule, skip: Tensor | None) -> None:
    """Torch's own fused Adam: one pass over the memory instead of eight."""
    params, exp_avgs, exp_avg_sqs = (batch.tensors for batch in operands)
    step = torch.zeros((), dtype=torch.float32, device=params[0].device).add_(rule.step)
    lr = rule.lr.float() if isinstance(rule.lr, Tensor) else rule.lr
    fused: Any = torch._fused_adamw_ if rule.decoupled else torch._fused_adam_
    fused(
        params, grad.tensors, exp_avgs, exp_avg_sqs, [], [step] * len(params),
        lr=lr, beta1=rule.beta1, beta2=rule.beta2, weight_decay=rule.weight_decay, eps=rule.eps,
        amsgrad=False, maximize=False, found_inf=None if skip is None else skip.float(),
    )  # fmt: skip
