"""FusedAdam."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from apogee._multi_tensor import formulas
from apogee._multi_tensor.update import Update
from apogee._runtime.tensors import Scalar
from apogee.optim._apex import ApexOptimizer, ExtensionFunction
from apogee.optim._groups import Closure, Group, Params, refuse_amsgrad
from apogee.optim.standard import require_adam

_ADAM = Update(formulas.adam, takes_step=True, takes_context=True)


class FusedAdam(ApexOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 decay, in one kernel launch for each group and dtype::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * ((m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p)

    t is the parameter's own count of steps. The moments of 16-bit parameters are float32. The arguments are
    Apex's, and the last two are ours. Unlike in `AdamW`, the decay is 0 by default, and state is lean only on request.

    Args:
        bias_correction: False leaves out the two divisions by `1 - beta^t`.
        amsgrad: refused, as by Apex. `Adam` and `AdamW` have it.
        set_grad_none: whether `zero_grad()` sets the gradients to None, or else to zero.
        capturable: keep `lr` and `step` on the device, so that the step can be captured in a CUDA graph and can
            follow a GradScaler without waiting for the GPU.
        master_weights: update float32 copies of 16-bit parameters, and round them into the parameters.
        max_grad_norm: take the one-pass step, which unscales, checks, clips to this norm and updates. It skips a
            step whose norm is inf or NaN, leaves `.grad` unchanged, and leaves the norm in `grad_norm`.
        state_dtype: the dtype of the moments. With `torch.bfloat16` they are stored with stochastic rounding, as
            are bfloat16 parameters that have no master, so that changes too small for bfloat16 still add up.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> FusedAdam([weight], lr=0.1, weight_decay=0.5).step()
        >>> weight.detach()
        tensor([0.8500, 1.0500])
    """

    _STATE_KEYS = ("exp_avg", "exp_avg_sq")
    _MODES = ("adam_w_mode",)

    adam_w_mode = 1
    multi_tensor_adam = ExtensionFunction("multi_tensor_adam")
    multi_tensor_adam_capturable = ExtensionFunction("multi_tensor_adam_capturable")
    multi_tensor_adam_capturable_master = ExtensionFunction("multi_tensor_adam_capturable_master")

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
        self.adam_w_mode, self.set_grad_none, self.capturable = int(bool(adam_w_mode)), set_grad_none, capturable
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, {**defaults, **self._take_options(max_grad_norm, master_weights, state_dtype)})

    @property
    def param_groups_master(self) -> list[Group]:
        """One {'params': [...]} for each group, with each parameter's master or None. A float32 weight is its own."""
        listed = self._master_groups()
        for group, masters in zip(self.param_groups, listed):
            for position, param in enumerate(group["params"] if self._setting(group, "master_weights") else ()):
                if param.element_size() > 2:
                    masters["params"][position] = param.detach()
        return listed

    @param_groups_master.setter
    def param_groups_master(self, groups: list[Group]) -> None:
        self._set_master_groups(groups)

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

    def _rule(self, group: Group) -> tuple[Update, dict[str, Any]]:
        return _ADAM, self._moment_settings(group, self._setting(group, "adam_w_mode"))

    def _adapt_group(self, name: str, group: Group, theirs: Group, saved: Mapping[str, Any]) -> None:
        require_adam(name, theirs)
        decoupled = group.pop("decoupled_weight_decay", None)  # torch's name
        super()._adapt_group(name, group, theirs if decoupled is None else {**theirs, "adam_w_mode": decoupled}, saved)
