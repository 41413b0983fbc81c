"""LARC: layer-wise adaptive rate control, around any optimizer."""

from __future__ import annotations

from typing import Any

import torch

from apogee.ops.dispatch import scalar_for
from apogee.ops.plan import Plan
from apogee.ops.vector_norm import home_device, row_squares
from apogee.optim._base import Closure, run_closure
from apogee.optim._cohort import Group, parameter_name
from apogee.portable import scale
from apogee.runtime import versions
from apogee.runtime.rules import PerTensor


class LARC(torch.optim.Optimizer):
    """Rescales each gradient in place so that the tensor moves by a fixed share of its size, then steps `optimizer`.

        a = trust_coefficient * |p| / (|g| + weight_decay * |p| + eps)
        g = (g + weight_decay * p) * (min(a / lr, 1) if clip else a)

    A tensor whose |p| or |g| is zero keeps its gradient and gets no decay. LARC derives from Optimizer so that
    schedulers take it; groups, state and hooks are all the inner optimizer's.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name in ("state", "defaults") or name.startswith("_optimizer_"):  # the latter are torch's hook tables
            return getattr(self.optim, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optim", "trust_coefficient", "clip", "eps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "optim" in state:
            vars(self).update(state)
        else:
            self.optim.__setstate__(state)

    def __repr__(self) -> str:
        return repr(self.optim)

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.optim.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        self.optim.add_param_group(param_group)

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
        device = home_device(plan)
        grad_norms, param_norms = (row_squares(Plan([tensors]), device).sqrt() for tensors in plan.lists)
        lr, decay = (scalar_for(value, device, kernel=False) for value in (group["lr"], group.get("weight_decay", 0)))
        rates = self.trust_coefficient * param_norms / (grad_norms + decay * param_norms + self.eps)
        if self.clip:
            rates = (rates / lr).clamp(max=1.0)
        idle = (param_norms == 0) | (grad_norms == 0)
        plan.run(
            scale.axpby, PerTensor(rates.masked_fill(idle, 1.0)), PerTensor((rates * decay).masked_fill(idle, 0.0))
        )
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
