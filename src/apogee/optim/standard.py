"""Adam, AdamW and SGD, with torch's arguments, defaults and checkpoints."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from apogee._multi_tensor import formulas
from apogee._multi_tensor.update import Update
from apogee._runtime.tensors import Scalar
from apogee.optim._base import FusedOptimizer
from apogee.optim._checkpoint import SETTINGS_KEY
from apogee.optim._groups import Group, Params, check_sgd, require_not_negative
from apogee.optim._sgd_rule import SgdRule

_ADAM = Update(formulas.adam, takes_step=True, takes_context=True)


def require_adam(name: str, theirs: Group) -> None:
    """Torch's RAdam has Adam's state, and lacks only this key."""
    if "foreach" in theirs and "amsgrad" not in theirs:
        raise ValueError(f"{name} is torch's but has no 'amsgrad', so it is another kind of optimizer's.")
    if not theirs.get("correct_bias", True):
        raise ValueError(f"{name} has correct_bias=False, which this optimizer cannot continue.")


class _TorchLike(FusedOptimizer):
    _TAKES_COMPLEX = True

    def _follows_scaler(self) -> bool:
        return bool(self.defaults.get("fused")) or super()._follows_scaler()

    def _check_group(self, name: str, group: Group, error: type[Exception] = TypeError) -> None:
        super()._check_group(name, group, error)
        if group.get("differentiable"):
            raise ValueError(
                f"{name} has differentiable=True, but autograd cannot see a fused step. Use torch's class."
            )


class Adam(_TorchLike):
    """`torch.optim.Adam` in one kernel launch for each group and dtype::

        g = g + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    It has torch's arguments, defaults and checkpoints, and the last three arguments beside. Unlike in torch, bfloat16
    parameters get lean state: it and they are stored with stochastic rounding, so that changes too small for bfloat16
    still add up. float16 parameters get float32 state. `FusedAdam` is the class with Apex's arguments.

    Args:
        amsgrad: divide by the largest v so far.
        foreach: accepted and not used.
        maximize: step along the gradient, not against it.
        capturable: keep the rate and the counts on the device, so that a CUDA graph can hold the step.
        differentiable: must be false, since autograd cannot see a fused step.
        fused: follow a GradScaler without waiting for the GPU, as `capturable` does too.
        decoupled_weight_decay: decay as `AdamW` does.
        max_grad_norm: take the one-pass step, which unscales, checks, clips to this norm and updates. It skips a
            step whose norm is inf or NaN, leaves `.grad` unchanged, and leaves the norm in `grad_norm`.
        master_weights: update float32 copies of 16-bit parameters, and round them into the parameters.
        state_dtype: `torch.bfloat16` or `torch.float32`, for the moments of all parameters.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> Adam([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    _STATE_KEYS = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: Scalar | None = None,
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        require_not_negative({"learning rate": lr, "epsilon value": eps, "weight_decay value": weight_decay})
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize, foreach=foreach,
            capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip
        self.capturable = capturable
        super().__init__(params, {**defaults, **self._take_options(max_grad_norm, master_weights, state_dtype)})

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return (*self._STATE_KEYS, "max_exp_avg_sq") if group["amsgrad"] else self._STATE_KEYS

    def _rule(self, group: Group) -> tuple[Update, dict[str, Any]]:
        return _ADAM, dict(
            lr=group["lr"], betas=group["betas"], eps=group["eps"], weight_decay=group["weight_decay"],
            bias_correction=True, decoupled=bool(group["decoupled_weight_decay"]),
        )  # fmt: skip

    def _adapt_group(self, name: str, group: Group, theirs: Group, saved: Mapping[str, Any]) -> None:
        require_adam(name, theirs)
        if not group.pop("bias_correction", True):
            raise ValueError(f"{name} has bias_correction=False, which only FusedAdam can continue.")
        decoupled = group.pop("adam_w_mode", saved.get(SETTINGS_KEY, {}).get("adam_w_mode"))  # FusedAdam's name
        decoupled = bool(group["decoupled_weight_decay"] if decoupled is None else decoupled)
        if not isinstance(self, AdamW):
            group["decoupled_weight_decay"] = decoupled
        elif decoupled or group["weight_decay"] == 0:
            group["decoupled_weight_decay"] = True
        else:
            raise ValueError(f"{name} has L2 weight decay, and would train differently in AdamW. Load it into Adam.")

    def _count_of_uncounted(self, group: Group) -> Any:
        return group["step"] if "step" in group else super()._count_of_uncounted(group)  # as Apex saves it

    def _after_load(self, saved: Mapping[str, Any]) -> None:
        super()._after_load(saved)
        for group in self.param_groups:
            group.pop("step", None)  # nothing here would advance it


class AdamW(Adam):
    """`torch.optim.AdamW`: `p = p * (1 - lr * weight_decay)`, and then the step of `Adam` without its decay.

    `Adam` describes the arguments, and what this class adds to torch's.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.5, max_grad_norm=1.0)
        >>> optimizer.step()
        >>> weight.detach(), optimizer.grad_norm.item()
        (tensor([0.8500, 1.0500]), 5.0)
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused, decoupled_weight_decay=True, max_grad_norm=max_grad_norm,
            master_weights=master_weights, state_dtype=state_dtype,
        )  # fmt: skip


class SGD(SgdRule, _TorchLike):
    """`torch.optim.SGD` in one kernel launch for each group and dtype::

        d = g + weight_decay * p
        b = momentum * b + (1 - dampening) * d        (b = d on a parameter's first step)
        p = p - lr * (d + momentum * b if nesterov else b)

    Gradients may be sparse. `Adam` describes the keyword-only arguments, and the state of 16-bit parameters.
    `FusedSGD` is the class with Apex's arguments.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> SGD([weight], lr=0.5, max_grad_norm=1.0).step()
        >>> weight.detach()
        tensor([0.7000, 1.4000])
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        check_sgd(lr, momentum, dampening, weight_decay, nesterov)
        defaults = dict(
            lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov,
            maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused,
        )  # fmt: skip
        super().__init__(params, {**defaults, **self._take_options(max_grad_norm, master_weights, state_dtype)})

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if self._rule(group)[1]["has_momentum"] else ()

    def _counts_steps(self, group: Group) -> bool:
        """The random bits need a count too."""
        dtypes = [self._setting(group, "state_dtype"), *(param.dtype for param in group["params"])]
        return super()._counts_steps(group) or torch.bfloat16 in dtypes

    def _dithers(self, cohort: Any) -> bool:
        return cohort.has_bfloat16 and cohort.is_counted

    def _adapt_group(self, name: str, group: Group, theirs: Group, saved: Mapping[str, Any]) -> None:
        after = group.get("wd_after_momentum", saved.get(SETTINGS_KEY, {}).get("wd_after_momentum"))
        if after and group["weight_decay"] != 0:
            raise ValueError(f"{name} was saved with wd_after_momentum=True, which only FusedSGD can continue.")
