"""FusedAdagrad."""

from __future__ import annotations

from apogee.ops import amp_c_updates
from apogee.optim._base import FusedOptimizer, Params
from apogee.optim._cohort import Cohort
from apogee.portable import adagrad
from apogee.runtime.rules import AdagradRule, GradControl, Scalar


class FusedAdagrad(FusedOptimizer):
    """Adagrad, with no decay of the rate. The sums of 16-bit parameters are float32.

        g = g + weight_decay * p
        sum = sum + g^2
        p = p - lr * g / (sqrt(sum) + eps)

    With `adagrad_w_mode`, the decay joins the update instead of the gradient.
    """

    _STATE_KEYS = ("sum",)
    _SETTINGS = ("adagrad_w_mode",)
    _COUNTS_STEPS = False

    adagrad_w_mode = 0
    multi_tensor_adagrad = staticmethod(amp_c_updates.multi_tensor_adagrad)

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

    def _update_cohort(self, cohort: Cohort, control: GradControl) -> None:
        group = cohort.group
        rule = AdagradRule(group["lr"], group["eps"], group["weight_decay"], bool(self.adagrad_w_mode))
        cohort.plan.run(adagrad.update, rule)
