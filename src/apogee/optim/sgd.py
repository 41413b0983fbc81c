"""FusedSGD."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import required  # type: ignore[attr-defined]

from apogee.ops import amp_c_updates
from apogee.ops.dispatch import to_device
from apogee.optim._base import Closure, FusedOptimizer, Params, clipping_limit
from apogee.optim._cohort import Cohort, Group, Members, State
from apogee.optim._lean import checked_state_dtype
from apogee.portable import sgd
from apogee.runtime.rules import GradControl, Scalar, SgdRule

# The host never learns whether a one-pass step was skipped, so under dampening, where the first applied step
# differs from the others, a flag on the device says that it is still to come.
_FIRST_RUN = "first_run"


class FusedSGD(FusedOptimizer):
    """SGD with momentum, as in torch, in one kernel launch for each group and dtype.

        d = g + weight_decay * p
        b = momentum * b + (1 - dampening) * d        (b = d on a parameter's first step)
        p = p - lr * (d + momentum * b if nesterov else b)

    Args:
        wd_after_momentum: add the decay to the final update instead of to the gradient.
        materialize_master_grads: under `amp` with master weights, whether the masters get float32 gradients.
        max_grad_norm: take the one-pass step; see `FusedAdam`.
        master_weights: update float32 copies of 16-bit parameters, and round them into the parameters.
        state_dtype: the dtype of the buffers; see `FusedAdam`. By default it is that of the weights.
    """

    _STATE_KEYS = ("momentum_buffer",)
    _SETTINGS = ("wd_after_momentum", "materialize_master_grads", "_uses_masters", "_chosen_dtype")
    _COUNTS_STEPS = False
    _SPARSE_ERROR = None

    set_grad_none = False
    wd_after_momentum = False
    materialize_master_grads = True
    most_recent_scale = 1.0
    scale_set_by_backward = False
    multi_tensor_sgd = staticmethod(amp_c_updates.multi_tensor_sgd)

    def __init__(
        self,
        params: Params,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        *,
        max_grad_norm: Scalar | None = None,
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        if lr is not required and lr < 0:
            raise ValueError(f"Invalid learning rate: {lr}")
        if momentum < 0:
            raise ValueError(f"Invalid momentum value: {momentum}")
        if weight_decay < 0:
            raise ValueError(f"Invalid weight_decay value: {weight_decay}")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum above zero and no dampening.")
        self._clipping_limit, self._uses_masters = clipping_limit(max_grad_norm), master_weights
        if self._clipping_limit is not None:
            self._step_supports_amp_scaling = True
        self._chosen_dtype = checked_state_dtype(state_dtype)
        if self._is_lean:  # the count serves the random bits alone, and a captured step must advance it
            self._device_keys = ("step",)
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads
        super().__init__(
            params, dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        )

    def step(self, closure: Closure = None, *, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """Update the parameters that have gradients. Returns what `closure` returns."""
        loss = self._fused_step(closure, grad_scaler)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False
        return loss

    def get_momentums(self, params: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        """The parameters' buffers, created if need be, and whether the last one is new."""
        is_new = True
        for param in params:
            is_new = self.state[param].get("momentum_buffer") is None
            if is_new:
                self.state[param]["momentum_buffer"] = torch.zeros_like(param.detach(), dtype=self._chosen_dtype)
        return [self.state[param]["momentum_buffer"] for param in params], is_new

    def _state_dtype(self, weight: Tensor) -> torch.dtype:
        return weight.dtype

    def _wants_master(self, param: Tensor) -> bool:
        return self._uses_masters and param.element_size() == 2

    def _group_members(self, index: int) -> Members:
        members = super()._group_members(index)
        if self.materialize_master_grads or not self._model_of:
            return members
        grads = [grad if model is None else model.grad for grad, model in zip(members.grads, members.copies)]
        return members._replace(grads=grads)

    def _pending_scale(self) -> float:
        return 1.0 / self.most_recent_scale

    def _cohort_tags(self, index: int, members: Members, fresh: Mapping[Tensor, State]) -> Sequence[Hashable] | None:
        """True for new buffers, the device flag for those that may still be new, and None for the rest."""
        if self.param_groups[index]["dampening"] == 0:  # then a first step is like any other, on a buffer of zeros
            return None
        return [param in fresh or state.get(_FIRST_RUN) for param, state in zip(members.params, members.states)]

    def _update_cohort(self, cohort: Cohort, control: GradControl) -> None:
        group, first_run = cohort.group, cohort.tag
        if first_run is True and control.skip is not None:
            first_run = torch.ones((), dtype=torch.int32, device=control.skip.device)
        elif isinstance(first_run, Tensor):
            sharers = sum(state.get(_FIRST_RUN) is first_run for state in self.state.values())
            first_run = (
                first_run.clone() if sharers > len(cohort.members.params) else first_run
            )  # some sit this one out
        if first_run is not cohort.tag:
            for param in cohort.members.params:
                self.state[param][_FIRST_RUN] = first_run
        values = (group["lr"], group["momentum"], group["dampening"], group["weight_decay"])
        switches = (bool(group["momentum"] != 0), bool(group["nesterov"]), bool(self.wd_after_momentum))
        on_device = isinstance(first_run, Tensor)
        rule = SgdRule(*values, first_run if on_device else float(bool(first_run)), *switches)
        cohort.plan.run(sgd.update, rule, control, self._dither(cohort))
        if on_device:
            first_run.mul_(0 if control.skip is None else to_device(control.skip, first_run.device).reshape(()) != 0)

    def _adapt_loaded(self, groups: list[Group], states: dict[Any, State]) -> None:
        for state in states.values():
            state.pop(_FIRST_RUN, None)  # torch.distributed.checkpoint makes up an entry for each key that it sees here

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # A buffer that no step has used yet is saved as absent, so the format needs no flag.
        saved["state"] = {
            key: {name: value for name, value in state.items() if name != _FIRST_RUN}
            for key, state in saved["state"].items()
            if not state.get(_FIRST_RUN, False)
        }
        return saved

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("nesterov", False)
