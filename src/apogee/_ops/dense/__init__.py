"""Dense layers with their activations. The products are torch's, and a whole chain is one node of autograd's graph."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from apogee._ops.define import as_one_node, is_eager
from apogee._ops.dense import chain, reference
from apogee._ops.dense.chain import Optionals, Tensors
from apogee._ops.dense.operands import check_layers, prepared
from apogee._ops.dense.reference import GELU, NONE, RELU, SIGMOID
from apogee._runtime import backend
from apogee._runtime.versions import is_compiling, is_tracing

AROUND_GELU = (GELU, NONE)
_NODE_ELEMENTS = 2**26  # with fewer values in a GELU, a Python node costs the host more than its kernel saves the GPU


class DenseChain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: Sequence[int], x: Tensor, *parameters: Any) -> Tensor:
        count = len(activations)
        return chain.record(ctx, x, parameters[:count], parameters[count:], activations)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (None, *chain.gradients(ctx, grads[0], ctx.needs_input_grad[1:]))


# Without `Function.apply`'s care for torch.func, which the eager route has ruled out.
_apply = super(torch.autograd.Function, DenseChain).apply  # type: ignore[misc]


def by_formula(x: Tensor, weights: Tensors, biases: Optionals, activations: Sequence[int]) -> Tensor:
    if is_compiling() or not is_tracing():  # a trace would warn of each comparison
        check_layers(x, weights, biases)
    for weight, bias, activation in zip(weights, biases, activations):
        x = reference.layer(x, weight, bias, activation)[0]
    return x


def _layers(x: Tensor, weights: Tensors, biases: Optionals, activations: Sequence[int]) -> Tensor:
    x, weights, biases = prepared(x, weights, biases)
    if is_eager(x, *weights, *biases) and not (torch.is_inference_mode_enabled() and torch.is_grad_enabled()):
        return _apply(activations, x, *weights, *biases)
    return by_formula(x, weights, biases, activations)


def dense(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Torch's operator already adds the bias in the product's epilogue, which leaves nothing to fuse.

    Checks would make this slower than `nn.Linear`, so they only run to explain a failure.
    """
    try:
        # The public function is the one to which amp O1 gives mixed dtypes a meaning.
        return (reference.linear if input.dtype is weight.dtype else functional.linear)(input, weight, bias)
    except RuntimeError:
        check_layers(*prepared(input, (weight,), (bias,)))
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
        return _layers(input, (weight1, weight2), (bias1, bias2), AROUND_GELU)
    return dense(reference.activate(dense(input, weight1, bias1), GELU), weight2, bias2)


def unpack_mlp(bias: int, activation: int, operands: Sequence[Tensor]) -> tuple[Tensor, Any, Any, tuple[int, ...]]:
    """The input, the weights, the biases and the activations. `operands` has biases only if `bias` says so."""
    if activation not in (NONE, RELU, SIGMOID):
        raise RuntimeError(f"activation is {activation!r}; it must be 0 (none), 1 (ReLU) or 2 (sigmoid).")
    count = (len(operands) - 1) // (2 if bias else 1)
    if count < 1 or (bias and len(operands) % 2 == 0):
        each = "a weight and a bias" if bias else "a weight"
        raise RuntimeError(f"An MLP needs the input and {each} for each layer, not {len(operands)} tensors.")
    biases = operands[1 + count :] if bias else (None,) * count
    return operands[0], operands[1 : 1 + count], biases, (int(activation),) * count


def mlp_function(bias: int, activation: int, *args: Any) -> Any:
    """`args` are the input, all weights, and then all biases. The activation follows every layer."""
    if args and isinstance(args[0], Proxy):
        return args[0].tracer.create_proxy("call_function", mlp_function, (bias, activation, *args), {})
    return _layers(*unpack_mlp(bias, activation, args))
