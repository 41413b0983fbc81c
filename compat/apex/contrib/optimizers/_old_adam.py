"""Adam as Apex had it until 2019: eps meets the uncorrected second moment, and the corrections scale the decay too."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.formulas import Betas, advance_moments, correction
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.update import Control, Update
from apogee._multi_tensor.values import Value
from apogee._runtime.tensors import Scalar
from apogee.optim._groups import COUNT_KEY, Group, State, clipping_limit

MOMENTS = ("exp_avg", "exp_avg_sq")


def _formula(
    param: Value, grad: Value, exp_avg: Value, exp_avg_sq: Value, *, lr: Value, betas: Betas, eps: Value,
    weight_decay: Value, step: Value, bias_correction: bool, eps_inside_sqrt: bool,
) -> Sequence[Value]:  # fmt: skip
    exp_avg, exp_avg_sq = advance_moments(grad, exp_avg, exp_avg_sq, betas)
    first, second = (correction(beta, step, bias_correction) for beta in betas)
    step_size = lr * second**0.5 / first
    denominator = (exp_avg_sq + eps).sqrt() if eps_inside_sqrt else exp_avg_sq.sqrt() + eps
    return param * (1 - step_size * weight_decay) - step_size * (exp_avg / denominator), exp_avg, exp_avg_sq


UPDATE = Update(_formula, takes_step=True)


def settings(group: Mapping[str, Any], eps_mode: int) -> dict[str, Any]:
    numbers = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
    return dict(numbers, bias_correction=bool(group["bias_correction"]), eps_inside_sqrt=bool(eps_mode == 0))


def group_norm(grads: Sequence[Tensor]) -> Tensor:
    """The 2-norm of one or more gradients, on their device."""
    plan = Plan([grads], lambda _, row: f"gradient {row} of its group")
    return jobs.total_norm(jobs.row_totals(plan, plan.home))


def control(group: Group, grads: Sequence[Tensor], scale: Scalar, scaled_norm: Scalar | None) -> Control:
    """Unscale the gradients, and clip them by the norm of this group alone."""
    limit = clipping_limit(group.get("max_grad_norm"))
    if limit is None or not grads:
        return Control(1 / scale)
    norm: Any = group_norm(grads) if scaled_norm is None else scaled_norm
    return Control(1 / scale, norm=norm / scale, limit=limit)


def require_counts(groups: Sequence[Group], states: Mapping[Any, State]) -> None:
    """Give each loaded state a count. The newer FusedAdam saves one for each group."""
    for index, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            if param in states and COUNT_KEY not in states[param]:
                if COUNT_KEY not in group:
                    raise ValueError(f"state_dict has moments but no 'step' for parameter {position} of group {index}.")
                states[param][COUNT_KEY] = int(group[COUNT_KEY])
