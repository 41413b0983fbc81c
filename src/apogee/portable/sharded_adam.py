"""What DistributedFusedAdam needs beside `adam.update`."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.portable.batch import Batch
from apogee.portable.moments import advance_moments, direction
from apogee.portable.rows import Rows
from apogee.runtime.rules import GradControl, MomentRule, PerTensor, Scalar


def join_master(weight: Tensor, remainder: Tensor) -> Tensor:
    """The float32 whose bits are those of the bfloat16 `weight`, shifted up, plus the signed 16 of `remainder`."""
    wide = weight.float()
    master = (wide.view(torch.int32) + remainder.view(torch.int16)).view(torch.float32)
    # A remainder that outlived its weight can carry a zero or an infinity over into the NaNs.
    return torch.where(master.isnan(), wide, master)


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """The bfloat16 weight and the int16 remainder that `join_master` turns back into `master`."""
    bits = master.view(torch.int32).masked_fill(master.isnan(), 0x7FC00000)  # other NaNs could round to zero
    return ((bits + 0x8000) >> 16).short().view(torch.bfloat16), bits.short()


def update_with_remainders(rows: Rows, rule: MomentRule, control: GradControl) -> None:
    """[grad, weight, exp_avg, exp_avg_sq, new weight, remainder]. The remainders' bits come viewed as float16."""
    assert control.skip is None
    for grads, weights, exp_avgs, exp_avg_sqs, outputs, remainders in rows.batches():
        grad = grads.read().scaled(control.scale)
        master = Batch(list(map(join_master, weights.tensors, remainders.tensors)), grad.foreach)
        exp_avg, exp_avg_sq = exp_avgs.edit(), exp_avg_sqs.edit()
        advance_moments(grad, master, exp_avg, exp_avg_sq, rule, rule.uniform_decay)
        master.add_(direction(master, exp_avg, exp_avg_sq, rule, rule.uniform_decay), -rule.lr)
        exp_avgs.store(exp_avg)
        exp_avg_sqs.store(exp_avg_sq)
        for output, remainder, (high, low) in zip(
            outputs.tensors, remainders.tensors, map(split_master, master.tensors)
        ):
            output.copy_(high)
            remainder.view(torch.int16).copy_(low)


def copy(rows: Rows, factor: Scalar | PerTensor, *, skip: Tensor | None = None) -> None:
    """[x, out]: out = x * factor, unless `skip` is nonzero."""
    for xs, outputs in rows.batches(skip):
        outputs.store(xs.read().scaled(xs.pick(factor)))
