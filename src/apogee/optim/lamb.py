"""FusedLAMB and FusedMixedPrecisionLamb."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import lamb
from apogee._multi_tensor.plan import Plan, Work
from apogee._multi_tensor.update import Control, Counting
from apogee._runtime.tensors import HALVES, Scalar
from apogee.optim._apex import ApexOptimizer, ExtensionFunction
from apogee.optim._groups import Closure, Group, Params, refuse_amsgrad
from apogee.optim._kept_step import Cohort


class _Lamb(ApexOptimizer):
    _STATE_KEYS = ("exp_avg", "exp_avg_sq")
    _MODES = ("adam_w_mode", "use_nvlamb")
    _MARK = "grad_averaging"

    _always_measures = True
    adam_w_mode = 1
    use_nvlamb = False
    multi_tensor_l2norm = ExtensionFunction("multi_tensor_l2norm")

    def _limit(self, group: Group) -> None:
        """LAMB's clipping is part of its formula, and no one-pass step."""

    def _begin_groups(self, may_skip: bool) -> dict[int, Any]:
        limit = self.defaults["max_grad_norm"]  # the only one that Apex reads, so its clients change it here
        if vars(self).setdefault("_default_limit", limit) is not limit:
            self.max_grad_norm = self._default_limit = limit
        return super()._begin_groups(may_skip)

    def add_param_group(self, param_group: Group) -> None:
        vars(self).setdefault("_default_limit", self.defaults["max_grad_norm"])
        super().add_param_group(param_group)

    def _prepare(self, cohort: Cohort, plan: Plan, lr: Any, control: Control, counting: Counting) -> Sequence[Work]:
        group, limit = cohort.group, cohort.group["max_grad_norm"]
        settings = self._moment_settings(group, self._setting(group, "adam_w_mode"))
        settings.update(lr=lr, grad_norm=control.norm, max_grad_norm=0.0 if limit is None else limit)
        settings.update(
            grad_averaging=bool(group["grad_averaging"]), always_adapt=bool(self._setting(group, "use_nvlamb"))
        )
        return lamb.prepare(plan, cohort.extras, settings, control, counting)


class FusedLAMB(_Lamb):
    """LAMB, which torch lacks: the update of `FusedAdam`, rescaled for each tensor to that tensor's size::

        u = (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p
        p = p - lr * (|p| / |u|) * u

    The moments of 16-bit parameters are float32. Unlike Apex's, it leaves `.grad` unchanged. `FusedAdam` describes
    the other arguments.

    Args:
        grad_averaging: False adds g to m in place of `(1 - beta1) * g`.
        max_grad_norm: the gradients of all groups are first clipped to this norm. Zero or less clips nothing.
        use_nvlamb: rescale in groups without weight decay too, which otherwise take a plain Adam step.

    Example:
        >>> weight = torch.tensor([10.0, 10.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> FusedLAMB([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([9., 9.])
    """

    multi_tensor_lamb = ExtensionFunction("multi_tensor_lamb")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad("FusedLAMB", amsgrad)
        self.adam_w_mode, self.use_nvlamb, self.set_grad_none = int(bool(adam_w_mode)), use_nvlamb, set_grad_none
        adam = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(adam, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm))


class _SparseGradientError(RuntimeError, AssertionError):
    """Apex raises AssertionError from this class alone."""


class FusedMixedPrecisionLamb(_Lamb):
    """`FusedLAMB` with `lr` and `step` on the device, for GradScaler and CUDA graphs.

    A step whose gradient norm is inf or NaN is skipped, with or without a scaler.

    Args:
        step: the count of steps to start from.
        reduced_precision_dtype: parameters of this dtype get float32 masters at the first step.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, float("inf")])
        >>> FusedMixedPrecisionLamb([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([1., 1.])
    """

    _SETTINGS = ("reduced_precision_dtype",)
    _SPARSE_ERROR = _SparseGradientError

    capturable = True
    set_grad_none = False
    reduced_precision_dtype: torch.dtype | None = None
    multi_tensor_lamb = ExtensionFunction("multi_tensor_lamb_mp")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad("FusedLAMB", amsgrad)
        self.adam_w_mode, self.use_nvlamb = int(bool(adam_w_mode)), use_nvlamb
        self.reduced_precision_dtype = reduced_precision_dtype
        adam = dict(lr=lr, step=step, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(adam, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm))

    def _setting(self, group: Group, name: str) -> Any:
        if name == "master_weights" and name not in group:
            return self.reduced_precision_dtype
        return super()._setting(group, name)

    def _wants_master(self, param: Tensor, group: Group) -> bool:
        setting = self._setting(group, "master_weights")
        return param.dtype in HALVES and (setting is param.dtype or setting is True)

    @property
    def param_groups_full_precision(self) -> list[Group]:
        """Empty until the first step; then one {'params': [...]} for each group, with masters or None."""
        return self._master_groups() if self.state or self._masters.waiting else []

    @param_groups_full_precision.setter
    def param_groups_full_precision(self, groups: list[Group]) -> None:
        self._set_master_groups(groups)

    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """Update the parameters that have gradients. Returns what `closure` returns."""
        return self._fused_step(closure, grad_scaler)
