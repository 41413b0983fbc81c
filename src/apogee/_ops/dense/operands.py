"""Checking, casting and flattening the operands of matrix products and convolutions, which must share one dtype."""

from __future__ import annotations

import functools
import operator
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.dense.reference import unwrapped
from apogee._runtime.tensors import FLOATS, HALVES
from apogee._runtime.versions import autocast_dtype


def cast_target(x: Tensor) -> torch.dtype | None:
    """The dtype that mixed precision asks for, if any: autocast's, or under amp O1 that of a 16-bit input."""
    dtype = autocast_dtype(x.device.type)
    return x.dtype if dtype is None and x.dtype in HALVES and torch.mm is not unwrapped.mm else dtype


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    eligible = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(dtype) if eligible else tensor


def prepared(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, Any, Any]:
    """The operands in the dtype that mixed precision asks for."""
    dtype = cast_target(x)
    if dtype is None:
        return x, weights, biases
    return cast(x, dtype), [cast(weight, dtype) for weight in weights], [cast(bias, dtype) for bias in biases]


def as_matrix(x: Tensor) -> Tensor:
    if x.dim() == 2:
        return x
    return x.reshape(functools.reduce(operator.mul, x.shape[:-1], 1), x.shape[-1])  # a batched gradient has no flatten


def with_leading_dimensions(matrix: Tensor, x: Tensor) -> Tensor:
    """Autograd forbids writes into a view that a Function returns, so this does not count as one."""
    return matrix if x.dim() == 2 else torch.ops.aten._unsafe_view(matrix, [*x.shape[:-1], matrix.shape[1]])


def check_input(x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise RuntimeError(f"The input must be float16, bfloat16, float32 or float64, not {x.dtype}.")
    if x.dim() == 0:
        raise RuntimeError("The input must have at least one dimension.")


def check_operand(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor) -> None:
    if tensor.shape != shape:
        raise RuntimeError(
            f"The {name} has shape {tuple(tensor.shape)}, but must have {tuple(shape)} "
            f"for an input of shape {tuple(x.shape)}."
        )
    if tensor.dtype != x.dtype or tensor.device != x.device:
        raise RuntimeError(
            f"The {name} is {tensor.dtype} on {tensor.device}, but the input is {x.dtype} on {x.device}."
        )


def check_layers(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
    check_input(x)
    width, dtype, device = x.shape[-1], x.dtype, x.device
    for index, (weight, bias) in enumerate(zip(weights, biases)):
        shape = weight.shape
        fits = len(shape) == 2 and shape[1] == width and weight.dtype is dtype and weight.device == device
        if fits and (bias is None or (bias.shape == (shape[0],) and bias.dtype is dtype and bias.device == device)):
            width = shape[0]
            continue
        place = f" of layer {index}" if len(weights) > 1 else ""
        if weight.dim() != 2:
            raise RuntimeError(f"The weight{place} must be a matrix, not of shape {tuple(weight.shape)}.")
        check_operand("weight" + place, weight, (shape[0], width), x)
        if bias is not None:
            check_operand("bias" + place, bias, (shape[0],), x)
