"""A chain of dense layers as one autograd node. Host time decides its speed, so it makes few torch calls."""

from __future__ import annotations

from typing import Any, Callable, Optional, Sequence

import torch
from torch import Tensor

from apogee._runtime import backend
from apogee._runtime.versions import is_compiling, is_tracing
from apogee.ops import dispatch
from apogee.ops.dense_operands import cast, cast_target, check_layers, without_autocast
from apogee.ops.routes import EAGER, route
from apogee.portable import dense as portable

Tensors = Sequence[Tensor]
Optionals = Sequence[Optional[Tensor]]

_KERNEL_ELEMENTS = 2**24  # below this, two launches cost the host more than they save the GPU


def as_matrix(x: Tensor) -> Tensor:
    rank = x.dim()
    return x if rank == 2 else x.unsqueeze(0) if rank == 1 else x.flatten(0, -2)


def with_leading_dimensions(matrix: Tensor, x: Tensor) -> Tensor:
    """Autograd forbids writes into a view that a Function returns, so this does not count as one."""
    return matrix if x.dim() == 2 else torch.ops.aten._unsafe_view(matrix, [*x.shape[:-1], matrix.shape[1]])


def prepared(x: Tensor, weights: Tensors, biases: Optionals) -> tuple[Tensor, Tensors, Optionals]:
    """The operands in the dtype that mixed precision asks for."""
    dtype = cast_target(x)
    if dtype is None:
        return x, weights, biases
    return cast(x, dtype), [cast(weight, dtype) for weight in weights], [cast(bias, dtype) for bias in biases]


def composite(x: Tensor, weights: Tensors, biases: Optionals, activations: Sequence[int]) -> Tensor:
    """The chain in torch's own differentiable operators."""
    if is_compiling() or not is_tracing():  # torch.jit.trace would record the checks, and warn of each
        check_layers(x, weights, biases)
    for weight, bias, activation in zip(weights, biases, activations):
        x = portable.layer(x, weight, bias, activation)[0]
    return x


def forward(
    x: Tensor,
    weights: Tensors,
    biases: Optionals,
    activations: Sequence[int],
    layer: Callable[..., Any] = portable.fused_layer,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Each layer's result as a matrix, and what each activation keeps for `backward`."""
    results, kept, matrix = [], [], as_matrix(x)
    with without_autocast(x):
        for weight, bias, activation in zip(weights, biases, activations):
            matrix, for_slope = layer(matrix, weight, bias, activation)
            results.append(matrix)
            kept.append(for_slope)
    return results, kept


def backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensors,
    activations: Sequence[int],
    hidden: Tensors,
    kept: Optionals,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of `x`, of all weights and of all biases, or None where `needed`, in that order, says so."""
    count = len(weights)
    grads: list[Tensor | None] = [None] * (1 + 2 * count)
    inputs, grad = (as_matrix(x), *hidden), as_matrix(grad)
    may_launch = not (is_compiling() or torch.is_grad_enabled())
    least = 1 if may_launch and backend.requested() == "kernels" else _KERNEL_ELEMENTS
    with without_autocast(x):
        for index in range(count - 1, -1, -1):
            for_slope, bias_place = kept[index], 1 + count + index
            if for_slope is None:
                if needed[bias_place]:
                    grads[bias_place] = portable.bias_gradient(grad)
            elif needed[bias_place]:
                both = portable.activation_and_bias_gradients
                if may_launch and grad.numel() >= least and route(grad, for_slope) == EAGER:
                    both = dispatch.choose(both, grad, for_slope)
                grad, grads[bias_place] = both(grad, as_matrix(for_slope), activations[index])
            else:
                grad = portable.activation_gradient(grad, as_matrix(for_slope), activations[index])
            if needed[1 + index]:
                grads[1 + index] = portable.product(grad.t(), inputs[index])
            if index > 0 or needed[0]:
                grad = portable.product(grad, weights[index])
    if needed[0]:
        grads[0] = with_leading_dimensions(grad, x)
    return grads


def node_forward(ctx: Any, x: Tensor, weights: Tensors, biases: Optionals, activations: Sequence[int]) -> Tensor:
    check_layers(x, weights, biases)
    results, kept = forward(x, weights, biases, activations)
    result = with_leading_dimensions(results[-1], x)
    if kept[-1] is results[-1]:
        kept[-1] = result  # the tensor whose version tells of a later write
    ctx.save_for_backward(x, *weights, *biases, *kept, *results[:-1])
    ctx.activations = activations
    return result


def node_backward(ctx: Any, grad: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    activations, count = ctx.activations, len(ctx.activations)
    x, *saved = ctx.saved_tensors
    weights, kept, hidden = saved[:count], saved[2 * count : 3 * count], saved[3 * count :]
    if torch.is_grad_enabled():  # only under create_graph=True, where the hidden values must depend on the operands
        results, kept = forward(x, weights, saved[count : 2 * count], activations, portable.layer)
        hidden = results[:-1]
    return backward(grad, x, weights, activations, hidden, kept, needed)
