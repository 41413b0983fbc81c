"""Apex's extension for LayerNorm and RMSNorm. `x_or_y` is y if `memory_efficient`, else x."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex.normalization import _explicit


def forward(x: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    return _explicit.forward(x, None, None, shape, eps, False, "input")


def forward_affine(x: Tensor, shape: Sequence[int], gamma: Tensor, beta: Tensor, eps: float) -> list[Tensor]:
    return _explicit.forward(x, gamma, beta, shape, eps, False, "input")


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    return _explicit.forward(x, gamma, beta, shape, eps, False, "weight")


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _explicit.backward(dy, mean, invvar, x_or_y, shape, None, None, eps, False, memory_efficient)[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Sequence[int],
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _explicit.backward(dy, mean, invvar, x_or_y, shape, gamma, beta, eps, False, memory_efficient)


def rms_forward(x: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    return _explicit.forward(x, None, None, shape, eps, True, "input")


def rms_forward_affine(x: Tensor, shape: Sequence[int], gamma: Tensor, eps: float) -> list[Tensor]:
    return _explicit.forward(x, gamma, None, shape, eps, True, "input")


def rms_forward_affine_mixed_dtypes(x: Tensor, shape: Sequence[int], gamma: Tensor, eps: float) -> list[Tensor]:
    return _explicit.forward(x, gamma, None, shape, eps, True, "weight")


def rms_backward(
    dy: Tensor, invvar: Tensor, x_or_y: Tensor, shape: Sequence[int], eps: float, memory_efficient: bool = False
) -> Tensor:
    return _explicit.backward(dy, None, invvar, x_or_y, shape, None, None, eps, True, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Sequence[int],
    gamma: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _explicit.backward(dy, None, invvar, x_or_y, shape, gamma, None, eps, True, memory_efficient)
