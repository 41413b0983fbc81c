"""One dense layer with its activation, and their derivatives. Everything here but `fused_layer` is differentiable."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from apogee._runtime.tensors import HALVES
from apogee._runtime.versions import TORCH

NONE, RELU, SIGMOID, GELU = range(4)  # the first three are Apex's codes

# GELU's tanh approximation is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

unwrapped: Any = torch._C._VariableFunctions  # torch's functions, without the casts of amp O1
_aten = torch.ops.aten
_relu_backward = _aten.threshold_backward.default if TORCH >= (1, 12) else _aten.threshold_backward


def widened_on_old_cpus(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On a CPU, old torch lacks many 16-bit operators and accumulates others in 16 bits."""
    if TORCH >= (2, 5):
        return function

    def wrapper(first: Tensor, *others: Any) -> Tensor:
        if first.dtype not in HALVES or first.device.type == "cuda":  # torch 2.4 compiles no backward with is_cuda
            return function(first, *others)
        wide = [value.float() if isinstance(value, Tensor) else value for value in (first, *others)]
        return function(*wide).to(first.dtype)

    return wrapper


linear = widened_on_old_cpus(torch._C._nn.linear)
product = widened_on_old_cpus(unwrapped.mm)


@widened_on_old_cpus
def activate(x: Tensor, activation: int) -> Tensor:
    if activation == RELU:
        return torch.relu(x)
    if activation == SIGMOID:
        return torch.sigmoid(x)
    if activation == NONE:
        return x
    if TORCH >= (1, 12):
        return torch._C._nn.gelu(x, approximate="tanh")
    wide = x.float() if x.dtype in HALVES else x
    return (wide * torch.sigmoid(wide * (GELU_LINEAR + GELU_CUBIC * wide * wide))).to(x.dtype)


def layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> tuple[Tensor, Any]:
    """The result, and the activation's input if that is a GELU."""
    before = linear(x, weight, bias)
    return activate(before, activation), before if activation == GELU else None


def fused_layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> tuple[Tensor, Any]:
    """`layer` for a matrix, with the ReLU in the product's epilogue. Torch skips the epilogue of an empty product."""
    if activation == RELU and bias is not None and TORCH >= (2, 5) and x.numel() > 0:
        return unwrapped._addmm_activation(bias, x, weight.t()), None
    return layer(x, weight, bias, activation)


@widened_on_old_cpus
def activation_gradient(grad: Tensor, kept: Tensor, activation: int) -> Tensor:
    """`kept` is GELU's input, or the others' output."""
    if activation == RELU:
        return _relu_backward(grad, kept, 0)
    if activation == SIGMOID:
        return _aten.sigmoid_backward(grad, kept)
    if TORCH >= (1, 12):
        return _aten.gelu_backward(grad, kept, approximate="tanh")
    x = kept.float() if kept.dtype in HALVES else kept
    gate = torch.sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    return (grad * gate * (1 + x * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x))).to(grad.dtype)


@widened_on_old_cpus
def bias_gradient(grad: Tensor) -> Tensor:
    return unwrapped.sum(grad, 0)
