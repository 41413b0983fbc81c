"""A multilayer perceptron. Its operands come as Apex passes them: the input, all weights, then all biases."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.fx import Proxy

from apogee.ops import dense_chain as chain
from apogee.ops.dense_operands import cast, cast_target, check_layers, check_operand
from apogee.ops.routes import EAGER, route
from apogee.portable.dense import NONE, RELU, SIGMOID

ACTIVATIONS = {"none": NONE, "relu": RELU, "sigmoid": SIGMOID}


def _unpack(bias: int, activation: int, operands: Sequence[Tensor]) -> tuple[Tensor, Any, Any, tuple[int, ...]]:
    if activation not in (NONE, RELU, SIGMOID):
        raise RuntimeError(f"activation is {activation!r}; it must be 0 (none), 1 (ReLU) or 2 (sigmoid).")
    count = (len(operands) - 1) // (2 if bias else 1)
    if count < 1 or (bias and len(operands) % 2 == 0):
        each = "a weight and a bias" if bias else "a weight"
        raise RuntimeError(f"An MLP needs the input and {each} for each layer, not {len(operands)} tensors.")
    biases = operands[1 + count :] if bias else (None,) * count
    return operands[0], operands[1 : 1 + count], biases, (int(activation),) * count


class MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        return chain.node_forward(ctx, *_unpack(bias, activation, args))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        needed = ctx.needs_input_grad[2:]
        results = chain.node_backward(ctx, grads[0], (*needed, *(False,) * len(ctx.activations)))
        return (None, None, *results[: len(needed)])


def mlp_function(bias: int, activation: int, *args: Any) -> Any:
    if args and isinstance(args[0], Proxy):
        return args[0].tracer.create_proxy("call_function", mlp_function, (bias, activation, *args), {})
    dtype = cast_target(args[0]) if args else None
    if dtype is not None:
        args = tuple([cast(arg, dtype) for arg in args])
    # The node's forward pass is torch's operators, so ordinary parameters need no closer look.
    if args and route(args[0], *[arg for arg in args[1:] if type(arg) is not torch.nn.Parameter]) == EAGER:
        return MlpFunction.apply(bias, activation, *args)
    return chain.composite(*_unpack(bias, activation, args))


def explicit_forward(use_bias: int, activation: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The result, and all hidden activations in one vector, with no autograd graph."""
    x, weights, biases, activations = _unpack(use_bias, activation, inputs)
    check_layers(x, weights, biases)
    with torch.no_grad():
        *hidden, result = chain.forward(x, weights, biases, activations)[0]
        reserved = torch.cat([matrix.flatten() for matrix in hidden]) if hidden else x.new_empty(0)
        return [chain.with_leading_dimensions(result, x), reserved]


def explicit_backward(
    use_bias: int, activation: int, grad_out: Tensor, forward_result: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Any]:
    """One gradient for each of `inputs`, with no autograd graph."""
    x, weights, biases, activations = _unpack(use_bias, activation, inputs)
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
        kept = [None if activation == NONE else matrix for matrix in (*hidden, result)]
        needed = [place < len(inputs) for place in range(1 + 2 * len(weights))]
        return chain.backward(grad_out, x, weights, activations, hidden, kept, needed)[: len(inputs)]
