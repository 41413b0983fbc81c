"""LayerNorm with the width and the dtype of its weight."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, fx, nn

from apex import _function
from apex.normalization import _functions
from apogee._ops import define
from apogee._ops.layer_norm import reference
from apogee._runtime import versions
from apogee.nn import _norms

__all__ = ["FastLayerNorm", "FastLayerNormFN", "_fast_layer_norm"]


def fit_parameters(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Sequence[int]]:
    """The parameters and normalized_shape for a norm over as many trailing dimensions as the weight fills."""
    if weight.shape != bias.shape:
        raise RuntimeError(f"The weight's shape {list(weight.shape)} is not the bias's, {list(bias.shape)}.")
    if weight.dim() == 1 and x.shape[-1:] == weight.shape and (versions.is_compiling() or not versions.is_tracing()):
        return weight, bias, weight.shape
    for rank in range(1, x.dim() + 1):
        shape = [int(size) for size in x.shape[-rank:]]
        if reference.width_of_rows(shape) == weight.numel():
            return weight.reshape(shape), bias.reshape(shape), shape
    raise RuntimeError(
        f"The trailing dimensions of the input's shape {list(x.shape)} do not multiply to {weight.numel()}."
    )


def normalize_by_weight(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, memory_efficient: bool, autocast: Sequence[str]
) -> Tensor:
    if isinstance(x, fx.Proxy):
        return define.as_one_node(normalize_by_weight, x, weight, bias, eps, memory_efficient, autocast)
    return _norms.normalize(x, *fit_parameters(x, weight, bias), eps, False, "weight", memory_efficient, autocast)


def _fast_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
    return normalize_by_weight(x, weight, bias, epsilon, memory_efficient, _norms.ON_CUDA_AND_CPU)


class FastLayerNormFN(_function.ApexFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        if ctx is None:
            return normalize_by_weight(x, gamma, beta, epsilon, memory_efficient, _norms.NOWHERE)
        ctx.parameter_shape = gamma.shape
        return _functions.record(ctx, x, *fit_parameters(x, gamma, beta), epsilon, False, "weight", memory_efficient)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:  # type: ignore[override]
        dx, dgamma, dbeta = _functions.NormFunction.backward(ctx, grad_output)[:3]
        return _function.padded(ctx, dx, dgamma.reshape(ctx.parameter_shape), dbeta.reshape(ctx.parameter_shape))


class FastLayerNorm(nn.Module):
    """`MixedFusedLayerNorm` over the trailing dimensions that hold `hidden_size`."""

    memory_efficient = False  # older pickles lack it

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting():
            return normalize_by_weight(x, weight, bias, self.epsilon, self.memory_efficient, _norms.ON_CUDA)
        else:
            return reference.normalize(
                x, weight, bias, list(weight.shape), float(self.epsilon), False, False, weight.dtype
            )
