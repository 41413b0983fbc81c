"""FusedAdam."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from apogee.ops import amp_c_updates
from apogee.ops.plan import Plan
from apogee.optim._base import Closure, FusedOptimizer, Params, clipping_limit, refuse_amsgrad
from apogee.optim._cohort import Cohort, Group, State
from apogee.optim._lean import checked_state_dtype
from apogee.portable import adam
from apogee.portable import scale as scaling
from apogee.runtime.rules import GradControl, Scalar


class FusedAdam(FusedOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 decay, in one kernel launch for each group and dtype.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * ((m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p)

    Unlike in torch, t is counted for each group (`group["step"]`), and the moments of 16-bit parameters are float32.

    Args:
        capturable: keep `lr` and `step` on the device, so that the step can be captured in a CUDA graph and can
            follow a GradScaler without waiting for the GPU.
        master_weights: update float32 copies, and round them into the parameters. Needs `capturable` or
            `max_grad_norm`.
        max_grad_norm: take the one-pass step, which unscales, checks, clips to this norm and updates. It skips a
            step whose norm is inf or NaN, leaves `.grad` unchanged, and leaves the norm in `grad_norm`.
        state_dtype: the dtype of the moments. With `torch.bfloat16` they are stored with stochastic rounding, as
            are bfloat16 parameters that have no master, so that changes too small for bfloat16 still add up.
    """

    _STATE_KEYS = ("exp_avg", "exp_avg_sq")
    _SETTINGS = ("adam_w_mode", "capturable", "master_weights", "_chosen_dtype")

    adam_w_mode = 1
    capturable = False
    master_weights = False
    multi_tensor_adam = staticmethod(amp_c_updates.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(amp_c_updates.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(amp_c_updates.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: Scalar | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        self._clipping_limit, self._chosen_dtype = clipping_limit(max_grad_norm), checked_state_dtype(state_dtype)
        if capturable or self._clipping_limit is not None:
            self._step_supports_amp_scaling = True
            self._device_keys = ("lr", "step") if capturable else ("step",)
        elif master_weights:
            raise RuntimeError("Master weights need capturable=True, or the one-pass step (max_grad_norm).")
        self.adam_w_mode, self.set_grad_none = int(bool(adam_w_mode)), set_grad_none
        self.capturable, self.master_weights = capturable, master_weights
        super().__init__(
            params, dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        )
        if master_weights:
            self._master_weights.align(self.param_groups, self._wants_master)

    @property
    def _uses_masters(self) -> bool:  # type: ignore[override]
        return self.master_weights

    @property
    def param_groups_master(self) -> list[Group]:
        """One {'params': [...]} for each group, with each parameter's master, or None without `master_weights`."""
        self._master_weights.align(self.param_groups, self._wants_master, refresh=False)
        return self._master_weights.groups

    @param_groups_master.setter
    def param_groups_master(self, groups: list[Group]) -> None:
        self._master_weights.replace(self.param_groups, groups)

    def step(  # type: ignore[override]
        self,
        closure: Closure = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: Any = None,
    ) -> Any:
        """Update the parameters that have gradients. Returns what `closure` returns."""
        if any(legacy is not None for legacy in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam has been updated. Its step takes no grads, output_params, scale or grad_norms: "
                "call it as you would call torch.optim.Adam's."
            )
        return self._fused_step(closure, grad_scaler)

    def _update_cohort(self, cohort: Cohort, control: GradControl) -> None:
        rule = self._moment_rule(cohort.group, bool(self.adam_w_mode))
        cohort.plan.run(adam.update, rule, control, self._dither(cohort))
        grads, placed = cohort.plan.lists[0], cohort.plan.placed[0]
        if control.write_back and placed is not grads:  # it has unscaled copies of some
            left = [grad for grad, read in zip(grads, placed) if read is not grad]
            Plan([left], written=[0], sparse=[0]).run(scaling.scale, control.scale)

    def _adapt_loaded(self, groups: list[Group], states: dict[Any, State]) -> None:
        for index, group in enumerate(groups):
            decoupled = group.pop("decoupled_weight_decay", bool(self.adam_w_mode))
            if decoupled != bool(self.adam_w_mode) and group["weight_decay"] != 0:
                warnings.warn(
                    f"state_dict['param_groups'][{index}] was saved with decoupled_weight_decay={decoupled}. "
                    f"Build FusedAdam with adam_w_mode={decoupled} to go on with the same kind of weight decay.",
                    stacklevel=3,
                )
