"""A dense layer, and two of them around a GELU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from apogee._runtime import backend
from apogee._runtime.versions import is_compiling, is_tracing
from apogee.ops import dense_chain as chain
from apogee.ops.dense_operands import check_layers, check_operand
from apogee.ops.routes import EAGER, as_one_node, route
from apogee.portable.dense import GELU, NONE, activate, linear

_ALONE, _AROUND_GELU = (NONE,), (GELU, NONE)
_NODE_ELEMENTS = 2**26  # with fewer hidden values, a Python node costs the host more than its kernel saves the GPU


class FusedDenseFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return chain.node_forward(ctx, input, (weight,), (bias,), _ALONE)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return tuple(chain.node_backward(ctx, grads[0], ctx.needs_input_grad))


class DenseNoBiasFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        return chain.node_forward(ctx, input, (weight,), (None,), _ALONE)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return tuple(chain.node_backward(ctx, grads[0], (*ctx.needs_input_grad, False))[:2])


def _swap_middle(values: Any) -> tuple[Any, ...]:
    """Between the order of the arguments and that of a chain, which has its weights before its biases."""
    return values[0], values[1], values[3], values[2], values[4]


class FusedDenseGeluDenseFunc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
    ) -> Tensor:
        return chain.node_forward(ctx, input, (weight1, weight2), (bias1, bias2), _AROUND_GELU)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _swap_middle(chain.node_backward(ctx, grads[0], _swap_middle(ctx.needs_input_grad)))


def dense(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Torch's operator already adds the bias in the product's epilogue, which leaves nothing to fuse.

    Checks would make this slower than `nn.Linear`, so they only run to explain a failure.
    """
    try:
        # The public function is the one to which amp O1 gives mixed dtypes a meaning.
        return (linear if input.dtype is weight.dtype else functional.linear)(input, weight, bias)
    except RuntimeError:
        check_layers(*chain.prepared(input, (weight,), (bias,)))
        raise


def _node_pays(x: Tensor, weight: Tensor) -> bool:
    if is_compiling() or is_tracing():
        return False
    large = x.is_cuda and x.shape[:-1].numel() * weight.shape[0] >= _NODE_ELEMENTS
    return large or backend.requested() == "kernels"


def dense_gelu_dense(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    if isinstance(input, Proxy):
        return as_one_node(dense_gelu_dense, input, weight1, bias1, weight2, bias2)
    if _node_pays(input, weight1):
        x, weights, biases = chain.prepared(input, (weight1, weight2), (bias1, bias2))
        if route(x, *weights, *biases) == EAGER:
            return FusedDenseGeluDenseFunc.apply(x, weights[0], biases[0], weights[1], biases[1])
    return dense(activate(dense(input, weight1, bias1), GELU), weight2, bias2)


def checked_dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For parameters that no module vouches for: torch would broadcast some wrong shapes."""
    return chain.composite(*chain.prepared(input, (weight,), (bias,)), _ALONE)


def checked_dense_gelu_dense(input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    x, weights, biases = chain.prepared(input, (weight1, weight2), (bias1, bias2))
    check_layers(x, weights, biases)
    return dense_gelu_dense(x, weights[0], biases[0], weights[1], biases[1])


# The explicit passes record no autograd graph and ignore autocast.


def linear_bias_forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    check_layers(x, (weight,), (bias,))
    with torch.no_grad():
        return chain.with_leading_dimensions(chain.forward(x, (weight,), (bias,), _ALONE)[0][0], x)


def linear_bias_backward(x: Tensor, weight: Tensor, grad: Tensor) -> list[Any]:
    """The gradients of `x`, the weight and the bias."""
    check_layers(x, (weight,), (None,))
    check_operand("gradient", grad, (*x.shape[:-1], weight.shape[0]), x)
    with torch.no_grad():
        return chain.backward(grad, x, (weight,), _ALONE, (), (None,), (True,) * 3)


def linear_gelu_linear_forward(
    x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> list[Tensor]:
    """GELU's result, the final result, and GELU's input."""
    check_layers(x, (weight1, weight2), (bias1, bias2))
    with torch.no_grad():
        results, kept = chain.forward(x, (weight1, weight2), (bias1, bias2), _AROUND_GELU)
        return [chain.with_leading_dimensions(matrix, x) for matrix in (*results, *kept) if matrix is not None]


def linear_gelu_linear_backward(
    x: Tensor, gelu_input: Tensor, gelu_result: Tensor, weight1: Tensor, weight2: Tensor, grad: Tensor
) -> list[Tensor]:
    """The gradients of `x`, the first weight and bias, and the second weight and bias."""
    check_layers(x, (weight1, weight2), (None, None))
    check_operand("GELU input", gelu_input, (*x.shape[:-1], weight1.shape[0]), x)
    check_operand("GELU result", gelu_result, gelu_input.shape, x)
    check_operand("gradient", grad, (*x.shape[:-1], weight2.shape[0]), x)
    with torch.no_grad():
        hidden, kept = (chain.as_matrix(gelu_result),), (gelu_input, None)
        return list(_swap_middle(chain.backward(grad, x, (weight1, weight2), _AROUND_GELU, hidden, kept, (True,) * 5)))
