"""Apex's autograd Functions and functional forms for the norms. Only the functional forms follow autocast.

Clients inspect the parameter names of each `forward`, so all are spelt out.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import HALVES, compute_dtype
from apogee.ops import layer_norm_passes as passes
from apogee.ops.layer_norm import (
    NOWHERE,
    ON_CUDA_AND_CPU,
    check,
    fit_parameters,
    normalize,
    normalize_by_weight,
    result_dtype,
)
from apogee.portable import layer_norm as portable


class _Norm(torch.autograd.Function):
    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Our own classes take every route of the op. A client's subclass gets its `forward` and `backward` called."""
        if cls.__module__ == __name__:
            return cls.forward(None, *args, **kwargs)
        return super().apply(*args, **kwargs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:  # type: ignore[override]
        dx, dweight, dbias = passes.gradients(ctx, grad_output)
        if ctx.parameter_shape is not None:
            dweight, dbias = dweight.reshape(ctx.parameter_shape), dbias.reshape(ctx.parameter_shape)  # type: ignore[union-attr]
        return (dx, dweight, dbias, None, None, None)[: len(ctx.needs_input_grad)]


def _forward(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype_rule: str,
    memory_efficient: bool,
) -> Tensor:
    if ctx is None:
        return normalize(x, weight, bias, shape, eps, rms, dtype_rule, memory_efficient, NOWHERE)
    width = check(x, weight, bias, shape)
    results = passes.routed_forward(x, weight, bias, float(eps), rms, result_dtype(x, weight, dtype_rule), width)
    passes.save(ctx, x, weight, bias, results, float(eps), rms, width, bool(memory_efficient))
    ctx.parameter_shape = None
    return results[0]


class FusedLayerNormAffineFunction(_Norm):
    """LayerNorm in the input's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, bias, normalized_shape, eps, False, "input", memory_efficient)


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    """LayerNorm in the weight's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, bias, normalized_shape, eps, False, "weight", memory_efficient)


class FusedLayerNormFunction(_Norm):
    """LayerNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _forward(ctx, input, None, None, normalized_shape, eps, False, "input", memory_efficient)


class FusedRMSNormAffineFunction(_Norm):
    """RMSNorm in the input's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, None, normalized_shape, eps, True, "input", memory_efficient)


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    """RMSNorm in the weight's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, None, normalized_shape, eps, True, "weight", memory_efficient)


class FusedRMSNormFunction(_Norm):
    """RMSNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _forward(ctx, input, None, None, normalized_shape, eps, True, "input", memory_efficient)


class FastLayerNormFN(_Norm):
    """LayerNorm with the width and the dtype of `gamma`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        if ctx is None:
            return normalize_by_weight(x, gamma, beta, epsilon, memory_efficient, NOWHERE)
        y = _forward(ctx, x, *fit_parameters(x, gamma, beta), epsilon, False, "weight", memory_efficient)
        ctx.parameter_shape = gamma.shape
        return y


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm in the input's dtype."""
    return normalize(input, weight, bias, normalized_shape, eps, False, "input", memory_efficient, ON_CUDA_AND_CPU)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm in the weight's dtype."""
    return normalize(input, weight, bias, normalized_shape, eps, False, "weight", memory_efficient, ON_CUDA_AND_CPU)


def fused_layer_norm(
    input: Tensor, normalized_shape: Sequence[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """LayerNorm without parameters."""
    return normalize(input, None, None, normalized_shape, eps, False, "input", memory_efficient, ON_CUDA_AND_CPU)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm in the input's dtype."""
    return normalize(input, weight, None, normalized_shape, eps, True, "input", memory_efficient, ON_CUDA_AND_CPU)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm in the weight's dtype."""
    return normalize(input, weight, None, normalized_shape, eps, True, "weight", memory_efficient, ON_CUDA_AND_CPU)


def fused_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMSNorm without parameters."""
    return normalize(input, None, None, normalized_shape, eps, True, "input", memory_efficient, ON_CUDA_AND_CPU)


def fast_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
    """LayerNorm with the width and the dtype of the weight."""
    return normalize_by_weight(x, weight, bias, epsilon, memory_efficient, ON_CUDA_AND_CPU)


def manual_rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    """RMSNorm in torch's operators: in a 16-bit weight's dtype, and otherwise in float32 or wider."""
    check(input, weight, None, normalized_shape)
    if weight is not None and weight.dtype in HALVES:
        dtype = weight.dtype
    else:
        dtype = compute_dtype(each.dtype for each in (input, weight) if each is not None)
    return portable.normalize(input, weight, None, list(normalized_shape), eps, True, dtype)
