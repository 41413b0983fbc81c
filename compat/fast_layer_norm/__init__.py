"""Apex's extension behind `apex.contrib.layer_norm`."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.contrib.layer_norm.layer_norm import fit_parameters as _fit_parameters
from apex.normalization import _explicit


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
    """[z, mu, rsigma] for the rows of a matrix, with z in gamma's dtype."""
    if x.dim() != 2 or x.shape[1] != gamma.numel():
        raise RuntimeError(f"Expected an input of shape [rows, {gamma.numel()}], not {list(x.shape)}.")
    if epsilon < 0:
        raise RuntimeError(f"epsilon must not be negative, but is {epsilon}.")
    if gamma.dtype != beta.dtype:
        raise RuntimeError(f"gamma is {gamma.dtype}, but beta is {beta.dtype}.")
    return _explicit.forward(x, *_fit_parameters(x, gamma, beta), epsilon, False, "weight")


def ln_bwd(
    dz: Tensor,
    x_or_z: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """[dx, dgamma, dbeta], then the last two again as float32 partial sums, of which there is one."""
    if beta is None and memory_efficient:
        raise RuntimeError("With memory_efficient, beta is needed to recover the input from z.")
    # Wide parameters get wide gradients, so the partial sums are not rounded to 16 bits.
    weight = gamma.detach().flatten().to(torch.promote_types(gamma.dtype, torch.float32))
    bias = torch.zeros_like(weight) if beta is None else beta.detach().flatten().to(weight.dtype)
    dx, *sums = _explicit.backward(dz, mu, rsigma, x_or_z, weight.shape, weight, bias, 0.0, False, memory_efficient)
    gradients = [each.to(gamma.dtype, copy=True).view(gamma.shape) for each in sums]
    return [dx, *gradients, *(each.float().unsqueeze(0) for each in sums)]
