"""LARC: layer-wise adaptive rate control, around any optimizer."""

from __future__ import annotations

from typing import Any

import torch

from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.tracing import PerRow, Rows
from apogee._multi_tensor.values import Value, where
from apogee._runtime import versions
from apogee.optim._groups import Closure, Group, parameter_name, run_closure
from apogee.optim._wrapper import OptimizerWrapper


def _measure(rows: Rows) -> None:
    for column in rows:
        rows.total(column.load())


def _adapt(
    rows: Rows, grad_squares: Value, param_squares: Value, lr: Value, decay: Value, trust: Value, eps: Value, clip: bool
) -> None:
    grads, params = rows
    grad_norm, param_norm = grad_squares.sqrt(), param_squares.sqrt()
    rate = trust * param_norm / (grad_norm + decay * param_norm + eps)
    rate = (rate / lr).clamp(max=1.0) if clip else rate
    idle = (param_norm == 0) | (grad_norm == 0)
    grads.store(where(idle, 1.0, rate) * grads.load() + where(idle, 0.0, rate * decay) * params.load())


class LARC(OptimizerWrapper):
    """Rescales each gradient in place so that the tensor moves by a fixed share of its size, then steps `optimizer`::

        a = trust_coefficient * |p| / (|g| + weight_decay * |p| + eps)
        g = (g + weight_decay * p) * (min(a / lr, 1) if clip else a)

    A tensor whose `|p|` or `|g|` is zero keeps its gradient and gets no decay.

    Args:
        optimizer: any optimizer. Its groups give `lr` and `weight_decay`.
        trust_coefficient: the share.
        clip: never move further than `optimizer` would by itself.

    Example:
        >>> weight = torch.tensor([3.0, 4.0], requires_grad=True)
        >>> weight.grad = torch.tensor([30.0, 40.0])
        >>> LARC(SGD([weight], lr=1.0), trust_coefficient=0.1).step()
        >>> weight.detach()
        tensor([2.7000, 3.6000])
    """

    _INNER = "optim"
    _SAVED = ("trust_coefficient", "clip", "eps")

    def __init__(
        self, optimizer: torch.optim.Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    @versions.eager_only
    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        """Adapt the gradients and step. Returns what `closure` returns."""
        loss = run_closure(closure)
        with torch.no_grad():
            plans = [_plan(index, group) for index, group in enumerate(self.param_groups)]
            for group, plan in zip(self.param_groups, plans):
                if plan.count:
                    self._adapt(group, plan)
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    def _adapt(self, group: Group, plan: Plan) -> None:
        # A plan that writes nothing may add up the terms of a gradient that is still a sum over ranks.
        squares = (plan if plan.spread is None else Plan(plan.lists)).run(_measure)
        settings = (group["lr"], group.get("weight_decay", 0), self.trust_coefficient, self.eps, bool(self.clip))
        plan.run(_adapt, *map(PerRow, squares), *settings)
        versions.mark_written(plan.lists[0])


def _plan(index: int, group: Group) -> Plan:
    positions = [position for position, param in enumerate(group["params"]) if param.grad is not None]
    params = [group["params"][position] for position in positions]

    def describe(column: int, row: int) -> str:
        return parameter_name(index, positions[row]) + (".grad", "")[column]

    plan = Plan([[param.grad for param in params], params], describe, written=[0], sparse=[0])
    if plan.sparse_rows:
        raise RuntimeError(f"{describe(0, plan.sparse_rows[0])} must be dense: LARC does not support sparse gradients.")
    return plan
