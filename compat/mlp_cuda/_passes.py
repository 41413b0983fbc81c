"""The passes as separate functions. `inputs` are the input, all weights, and then all biases."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.dense import chain, unpack_mlp
from apogee._ops.dense.operands import check_layers, check_operand, with_leading_dimensions


def forward(use_bias: int, activation: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The result, and all hidden activations in one vector, with no autograd graph."""
    x, weights, biases, activations = unpack_mlp(use_bias, activation, inputs)
    check_layers(x, weights, biases)
    with torch.no_grad():
        *hidden, result = chain.forward(x, weights, biases, activations)[0]
        reserved = torch.cat([matrix.flatten() for matrix in hidden]) if hidden else x.new_empty(0)
        return [with_leading_dimensions(result, x), reserved]


def backward(
    use_bias: int, activation: int, grad_out: Tensor, forward_result: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Any]:
    """One gradient for each of `inputs`, with no autograd graph."""
    x, weights, biases, activations = unpack_mlp(use_bias, activation, inputs)
    check_layers(x, weights, biases)
    if len(forward_result) != 2:
        raise RuntimeError(f"forward_result must be the two tensors that forward gave, not {len(forward_result)}.")
    result, reserved = forward_result
    rows, widths = x.shape[:-1].numel(), [weight.shape[0] for weight in weights]
    check_operand("gradient", grad_out, (*x.shape[:-1], widths[-1]), x)
    check_operand("forward result", result, grad_out.shape, x)
    check_operand("reserved tensor", reserved, (rows * sum(widths[:-1]),), x)
    with torch.no_grad():
        pieces = reserved.split([rows * width for width in widths[:-1]]) if len(widths) > 1 else ()
        hidden = [piece.reshape(rows, width) for piece, width in zip(pieces, widths)]
        needed = [place < len(inputs) for place in range(1 + 2 * len(weights))]
        return chain.backward(grad_out, x, weights, activations, (*hidden, result), (), needed)[: len(inputs)]
