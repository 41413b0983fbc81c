"""NovoGrad's step: measure the gradients, blend the running norms, update."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apogee.ops.dispatch import scalar_for
from apogee.ops.plan import Plan
from apogee.portable import novograd, vector_norm
from apogee.runtime.rules import MomentRule, PerTensor


def measure(plan: Plan, device: torch.device, maximum: bool, flag: Tensor | None = None) -> Tensor:
    """The largest magnitude, or the sum of squares, of each gradient."""
    grads = Plan(plan.placed[:1])
    totals = grads.run(vector_norm.row_totals, 1.0, flag=flag, maximum=maximum)
    return grads.join(totals, device, order=math.inf if maximum else 1)


def update(plan: Plan, rule: MomentRule, norms: Tensor, totals: Tensor, maximum: bool) -> None:
    """Blend `totals` from `measure` into `norms` in place, and update the parameters."""
    beta2 = scalar_for(rule.beta2, norms.device, kernel=False)
    norms.data.copy_(novograd.blend_norms(norms.data, totals, beta2, maximum))
    plan.run(novograd.update, rule, PerTensor(norms.data))
