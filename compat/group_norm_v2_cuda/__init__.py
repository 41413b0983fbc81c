"""Apex's second extension for GroupNorm. `sm_margin` tuned its kernels, and has no effect here."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.contrib.group_norm import _explicit


def gn(
    x: Tensor,
    w: Tensor,
    b: Tensor,
    eps: float,
    silu: bool,
    num_groups: int,
    mean_var_out: Tensor | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """The result. `mean_var_out` receives the statistics that `gn_bwd` takes."""
    with torch.no_grad():
        y, stats = _explicit.forward(x, num_groups, w, b, eps, silu)
        if mean_var_out is not None:
            _explicit.check_stats(mean_var_out, x, num_groups)
            mean_var_out.copy_(stats.view(mean_var_out.shape))
    return y


def gn_bwd(
    grad_output: Tensor,
    x: Tensor,
    w: Tensor,
    b: Tensor,
    mean_var: Tensor,
    eps: float,
    silu: bool,
    num_groups: int,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `w` and `b`."""
    return _explicit.backward(grad_output, mean_var, x, num_groups, w, b, silu)
