"""FusedLAMB and FusedMixedPrecisionLamb."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from apogee.ops import amp_c_scaling, amp_c_updates, lamb
from apogee.optim._base import Closure, FusedOptimizer, Params, refuse_amsgrad
from apogee.optim._cohort import Cohort, Group
from apogee.runtime.rules import GradControl, LambRule, Scalar


class _Lamb(FusedOptimizer):
    _STATE_KEYS = ("exp_avg", "exp_avg_sq")
    _SETTINGS: ClassVar[tuple[str, ...]] = ("adam_w_mode", "use_nvlamb")

    _always_measures = True
    adam_w_mode = 1
    use_nvlamb = False
    multi_tensor_l2norm = staticmethod(amp_c_scaling.multi_tensor_l2norm)

    def _update_cohort(self, cohort: Cohort, control: GradControl) -> None:
        assert self.grad_norm is not None
        rule = self._moment_rule(cohort.group, bool(self.adam_w_mode), cohort.group["grad_averaging"])
        clipping = LambRule(self.grad_norm, self.defaults["max_grad_norm"] or 0.0, bool(self.use_nvlamb))
        lamb.update(cohort.plan, rule, clipping, control)


class FusedLAMB(_Lamb):
    """LAMB: AdamW's update u, rescaled for each tensor to that tensor's size.

        p = p - lr * (|p| / |u|) * u

    The gradients of all groups are first clipped to the norm `max_grad_norm` (zero or less: not at all); `.grad`
    itself stays unchanged. Groups without weight decay take a plain Adam step unless `use_nvlamb` is set.
    The moments of 16-bit parameters are float32.
    """

    multi_tensor_lamb = staticmethod(amp_c_updates.multi_tensor_lamb)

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

    Parameters of `reduced_precision_dtype` get float32 masters at the first step. A step whose gradient norm is
    inf or NaN is skipped, with or without a scaler.
    """

    _SETTINGS = (*_Lamb._SETTINGS, "reduced_precision_dtype")
    _SPARSE_ERROR = _SparseGradientError

    _device_keys = ("lr", "step")
    _step_supports_amp_scaling = True
    set_grad_none = False
    reduced_precision_dtype: torch.dtype | None = None
    multi_tensor_lamb = staticmethod(amp_c_updates.multi_tensor_lamb_mp)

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

    @property
    def _uses_masters(self) -> bool:  # type: ignore[override]
        return self.reduced_precision_dtype is not None

    def _wants_master(self, param: Tensor) -> bool:
        return param.dtype is self.reduced_precision_dtype

    @property
    def param_groups_full_precision(self) -> list[Group]:
        """Empty until the first step; then one {'params': [...]} for each group, with masters or None."""
        return self._master_weights.groups

    @param_groups_full_precision.setter
    def param_groups_full_precision(self, groups: list[Group]) -> None:
        self._master_weights.replace(self.param_groups, groups)

    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """Update the parameters that have gradients. Returns what `closure` returns."""
        loss = self._fused_step(closure, grad_scaler)
        if len(self._master_weights.groups) != len(self.param_groups):
            self._master_weights.align(self.param_groups, self._wants_master)
        return loss
