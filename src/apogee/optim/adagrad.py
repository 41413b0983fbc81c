"""FusedAdagrad."""

from __future__ import annotations

from typing import Any

from apogee._multi_tensor import formulas
from apogee._multi_tensor.update import Update
from apogee._runtime.tensors import Scalar
from apogee.optim._apex import ApexOptimizer, ExtensionFunction
from apogee.optim._groups import Group, Params


class FusedAdagrad(ApexOptimizer):
    """Adagrad, with Apex's arguments::

        g = g + weight_decay * p
        sum = sum + g^2
        p = p - lr * g / (sqrt(sum) + eps)

    Unlike torch's, it has no decay of the rate, and its sums start at zero. Those of 16-bit parameters are float32.

    Args:
        set_grad_none: whether `zero_grad()` sets the gradients to None, or else to zero.
        adagrad_w_mode: the decay joins the update instead of the gradient.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> FusedAdagrad([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    _STATE_KEYS = ("sum",)
    _MODES = ("adagrad_w_mode",)

    adagrad_w_mode = 0
    multi_tensor_adagrad = ExtensionFunction("multi_tensor_adagrad")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        self.adagrad_w_mode, self.set_grad_none = int(bool(adagrad_w_mode)), set_grad_none
        super().__init__(params, dict(lr=lr, eps=eps, weight_decay=weight_decay))

    def _rule(self, group: Group) -> tuple[Update, dict[str, Any]]:
        settings = {key: group[key] for key in ("lr", "eps", "weight_decay")}
        return Update(formulas.adagrad), dict(settings, decoupled=bool(self._setting(group, "adagrad_w_mode")))

    def _counts_steps(self, group: Group) -> bool:
        return False

    def _uses_count(self, group: Group) -> bool:
        return False

    def _has_group_step(self, group: Group) -> bool:
        return self._is_lean(group)  # for the random bits alone

    def _counts_on_device(self, group: Group, may_skip: bool) -> bool:
        return True
