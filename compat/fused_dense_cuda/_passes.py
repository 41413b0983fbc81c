"""The passes as separate functions, which record no graph and ignore autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex.fused_dense._chains import ALONE, swap_middle
from apogee._ops.dense import AROUND_GELU, chain
from apogee._ops.dense.operands import as_matrix, check_layers, check_operand, with_leading_dimensions


def linear_bias_forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    check_layers(x, (weight,), (bias,))
    with torch.no_grad():
        return with_leading_dimensions(chain.forward(x, (weight,), (bias,), ALONE)[0][0], x)


def linear_bias_backward(x: Tensor, weight: Tensor, grad: Tensor) -> list[Any]:
    """The gradients of `x`, the weight and the bias."""
    check_layers(x, (weight,), (None,))
    check_operand("gradient", grad, (*x.shape[:-1], weight.shape[0]), x)
    with torch.no_grad():
        return chain.backward(grad, x, (weight,), ALONE, (None,), (), (True,) * 3)


def linear_gelu_linear_forward(
    x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> list[Tensor]:
    """GELU's result, the final result, and GELU's input."""
    check_layers(x, (weight1, weight2), (bias1, bias2))
    with torch.no_grad():
        results, gelu_inputs = chain.forward(x, (weight1, weight2), (bias1, bias2), AROUND_GELU)
        return [with_leading_dimensions(matrix, x) for matrix in (*results, *gelu_inputs)]


def linear_gelu_linear_backward(
    x: Tensor, gelu_input: Tensor, gelu_result: Tensor, weight1: Tensor, weight2: Tensor, grad: Tensor
) -> list[Tensor]:
    """The gradients of `x`, the first weight and bias, and the second weight and bias."""
    check_layers(x, (weight1, weight2), (None, None))
    check_operand("GELU input", gelu_input, (*x.shape[:-1], weight1.shape[0]), x)
    check_operand("GELU result", gelu_result, gelu_input.shape, x)
    check_operand("gradient", grad, (*x.shape[:-1], weight2.shape[0]), x)
    with torch.no_grad():
        kept = (as_matrix(gelu_result), None), (gelu_input,)
        return list(swap_middle(chain.backward(grad, x, (weight1, weight2), AROUND_GELU, *kept, (True,) * 5)))
