"""The FusedLAMB of 2019."""

from __future__ import annotations

from apogee import optim
from apogee._runtime.tensors import Scalar
from apogee.optim._groups import Params


class FusedLAMB(optim.FusedLAMB):
    """`apex.optimizers.FusedLAMB` without `use_nvlamb`."""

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
    ) -> None:
        adam = (lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode)
        super().__init__(params, *adam, grad_averaging, set_grad_none, max_grad_norm)
