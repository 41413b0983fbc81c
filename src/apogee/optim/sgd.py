"""FusedSGD."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import required  # type: ignore[attr-defined]

from apogee._runtime.tensors import Scalar
from apogee.optim._apex import ApexOptimizer, ExtensionFunction
from apogee.optim._groups import Closure, Group, Params, check_sgd
from apogee.optim._sgd_rule import SgdRule


class FusedSGD(SgdRule, ApexOptimizer):
    """The formula of `SGD` with Apex's arguments, in one kernel launch for each group and dtype.

    The last three arguments are ours. Unlike in `SGD`, the rate has no default, and state is lean only on request.

    Args:
        wd_after_momentum: add the decay to the final update instead of to the gradient.
        materialize_master_grads: under `amp` with master weights, whether the masters get float32 gradients.
        set_grad_none: whether `zero_grad()` sets the gradients to None, or else to zero.
        max_grad_norm: take the one-pass step; see `FusedAdam`.
        master_weights: update float32 copies of 16-bit parameters, and round them into the parameters.
        state_dtype: the dtype of the buffers; see `FusedAdam`. By default it is that of the weights.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> FusedSGD([weight], lr=0.1, momentum=0.9).step()
        >>> weight.detach()
        tensor([0.7000, 1.4000])
    """

    _STATE_KEYS = ("momentum_buffer",)
    _MODES = ("wd_after_momentum",)
    _SETTINGS = ("materialize_master_grads",)
    _ROUNDS_STEP = True

    set_grad_none = False
    materialize_master_grads = True
    most_recent_scale = 1.0
    scale_set_by_backward = False
    multi_tensor_sgd = ExtensionFunction("multi_tensor_sgd")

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
        check_sgd(lr, momentum, dampening, weight_decay, nesterov)
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, {**defaults, **self._take_options(max_grad_norm, master_weights, state_dtype)})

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
                self.state[param]["momentum_buffer"] = torch.zeros_like(param.detach(), dtype=self.state_dtype)
        return [self.state[param]["momentum_buffer"] for param in params], is_new

    def _default_state_dtype(self, weight: torch.dtype) -> torch.dtype:
        return weight

    def _has_group_step(self, group: Group) -> bool:
        return self._is_lean(group)  # for the random bits alone

    def _follow_group_step(self, group: Group) -> None:
        """That count says nothing about whether a buffer is new."""

    def _only_step_was_written(self, saved: Mapping[str, Any], index: int, present: Group) -> bool:
        return False

    @property
    def _reads_model_gradients(self) -> bool:  # type: ignore[override]
        return not self.materialize_master_grads and self._stand_ins is not None and hasattr(self, "_amp_stash")

    def _pending_scale(self) -> float:
        return 1.0 / self.most_recent_scale

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("nesterov", False)
