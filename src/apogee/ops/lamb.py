"""LAMB's step, whose trust ratios need the norms of whole tensors."""

from __future__ import annotations

from torch import Tensor

from apogee.ops.plan import Plan
from apogee.ops.vector_norm import home_device
from apogee.portable import lamb
from apogee.runtime.rules import GradControl, LambRule, MomentRule, PerTensor


def update(plan: Plan, rule: MomentRule, clipping: LambRule, control: GradControl, flag: Tensor | None = None) -> None:
    """[grad, param, exp_avg, exp_avg_sq], and optionally copies. The flag is set if a norm is inf or NaN."""
    if not plan.spans_ranks:
        plan.run(lamb.update, rule, clipping, control, flag=flag)
        return
    squares = plan.join(plan.run(lamb.measure, rule, clipping, control, flag=flag), home_device(plan))
    plan.run(lamb.move, rule, clipping, control, PerTensor(squares))
