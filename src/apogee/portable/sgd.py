"""SGD with momentum."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.portable.batch import Batch
from apogee.portable.rounding import store_dithered
from apogee.portable.rows import Rows
from apogee.runtime.rules import Dither, GradControl, Scalar, SgdRule
from apogee.runtime.tensors import widest


def update(rows: Rows, rule: SgdRule, control: GradControl, dither: Dither | None = None) -> None:
    """[grad, param, momentum buffer], and optionally copies. A gradient may be sparse."""
    for grads, params, buffers, *copies in rows.batches(control.skip):
        param, change = params.edit(), grads.read().scaled(control.scale)
        results = [param]
        if not rule.decay_after_momentum:
            change = change.plus(param, rule.weight_decay)
        if rule.has_momentum:
            buffer = _advance(buffers.edit(), change, rule)
            results.append(buffer)
            change = (buffer * rule.momentum).add_(change) if rule.nesterov else buffer
        if rule.decay_after_momentum:
            change = change.plus(param, rule.weight_decay)
        if params.dtype is torch.float16:
            param.add_(params.rounded(change * rule.lr), -1.0)  # as Apex does; runs drift from torch's otherwise
        else:
            param.add_(change, -rule.lr)
        store_dithered([params, buffers], results, dither)
        for column in copies:
            column.store(param)


def _advance(buffer: Batch, change: Batch, rule: SgdRule) -> Batch:
    if isinstance(rule.first_run, Tensor):  # the buffers hold zeros while it is set
        weight: Scalar = 1 - rule.dampening * widest(rule.first_run == 0)
    elif rule.first_run:
        return buffer.map("zero_").add_(change)
    else:
        weight = 1 - rule.dampening
    return buffer.mul_(rule.momentum).add_(change.scaled(weight))
