"""The two passes over a chain of dense layers. Host time decides their speed, so they make few calls into torch.

A chain's operands are its input, all its weights, and then all its biases, which may be None.
"""

from __future__ import annotations

from typing import Any, Callable, Optional, Sequence

import torch
from torch import Tensor

from apogee._ops.define import is_eager
from apogee._ops.dense import launch, reference
from apogee._ops.dense.operands import as_matrix, check_layers, with_leading_dimensions
from apogee._ops.dense.reference import GELU, NONE, product
from apogee._runtime import backend
from apogee._runtime.versions import without_autocast

Tensors = Sequence[Tensor]
Optionals = Sequence[Optional[Tensor]]


def forward(
    x: Tensor,
    weights: Tensors,
    biases: Optionals,
    activations: Sequence[int],
    layer: Callable[..., Any] = reference.fused_layer,
) -> tuple[list[Tensor], list[Tensor]]:
    """Each layer's result as a matrix, and the input of each GELU, which its result does not tell."""
    results, gelu_inputs, matrix = [], [], as_matrix(x)
    with without_autocast(x.device.type):
        for weight, bias, activation in zip(weights, biases, activations):
            matrix, before = layer(matrix, weight, bias, activation)
            results.append(matrix)
            if activation == GELU:
                gelu_inputs.append(before)
    return results, gelu_inputs


def backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensors,
    activations: Sequence[int],
    results: Sequence[Any],
    gelu_inputs: Tensors,
    needed: Sequence[bool],
) -> list[Any]:
    """The gradient of each operand that is `needed`. The last of `results` is read only for a ReLU or a sigmoid."""
    count, device, dtype = len(weights), x.device, x.dtype
    grads: list[Any] = [None] * (1 + 2 * count)
    may_launch = not torch.is_grad_enabled() and is_eager(grad) and any(activations)
    gpu = backend.gpu_for(device) if may_launch else None
    inputs, unused, grad = (as_matrix(x), *results), list(gelu_inputs), as_matrix(grad)
    with without_autocast(x.device.type):
        for index in range(count - 1, -1, -1):
            activation, bias_place = activations[index], 1 + count + index
            kept = unused.pop() if activation == GELU else results[index]
            if gpu is not None and activation != NONE and needed[bias_place] and type(kept) is Tensor and grad.numel():
                both = launch.plan_gradients(gpu, device, dtype, grad.shape, activation)
                grad, grads[bias_place] = both(grad, kept, index < count - 1)  # the last gradient is the caller's
            else:
                if activation != NONE:
                    grad = reference.activation_gradient(grad, as_matrix(kept), activation)
                if needed[bias_place]:
                    grads[bias_place] = reference.bias_gradient(grad)
            if needed[1 + index]:
                grads[1 + index] = product(grad.t(), inputs[index])
            if index > 0 or needed[0]:
                grad = product(grad, weights[index])
    if needed[0]:
        grads[0] = grad if x.dim() == 2 else grad.reshape(x.shape)
    return grads


def record(ctx: Any, x: Tensor, weights: Tensors, biases: Optionals, activations: Sequence[int]) -> Tensor:
    """The chain inside the forward of a Function, whose backward calls `gradients`."""
    check_layers(x, weights, biases)
    results, gelu_inputs = forward(x, weights, biases, activations)
    output = with_leading_dimensions(results.pop(), x)
    # The output itself is saved, since its version tells of a later write.
    ctx.save_for_backward(x, *weights, *biases, *results, None if activations[-1] == NONE else output, *gelu_inputs)
    ctx.activations = activations
    return output


def gradients(ctx: Any, grad: Tensor, needed: Sequence[bool]) -> list[Any]:
    activations, count = ctx.activations, len(ctx.activations)
    x, *saved = ctx.saved_tensors
    weights, results, gelu_inputs = saved[:count], saved[2 * count : 3 * count], saved[3 * count :]
    if torch.is_grad_enabled():  # only under create_graph=True, where the hidden values must depend on the operands
        results, gelu_inputs = forward(x, weights, saved[count : 2 * count], activations, reference.layer)
    return backward(grad, x, weights, activations, results, gelu_inputs, needed)
