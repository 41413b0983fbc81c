"""Apex's autograd Functions and functional forms for the norms. Only the functional forms follow autocast.

Clients inspect the parameter names of each `forward`, so all are spelt out.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._function import ApexFunction, padded
from apogee._ops.layer_norm import check, norm, norm_from_output, reference
from apogee._runtime.tensors import HALVES, compute_dtype
from apogee.nn._norms import NOWHERE, ON_CUDA_AND_CPU, normalize, result_dtype


class NormFunction(ApexFunction):
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:  # type: ignore[override]
        if ctx.op is norm:
            return padded(ctx, *norm.gradients(ctx, [grad_output]))
        if torch.is_grad_enabled():
            raise RuntimeError(
                "With memory_efficient=True, a subclass of this Function has no second derivative. "
                "Use the modules or the functional forms, or pass memory_efficient=False."
            )
        return padded(ctx, *norm_from_output.gradients(ctx, [grad_output, None]))


def record(
    ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float, rms: bool,
    dtype_rule: str, memory_efficient: bool,
) -> Tensor:  # fmt: skip
    if ctx is None:
        return normalize(x, weight, bias, shape, eps, rms, dtype_rule, memory_efficient, NOWHERE)
    args = (x, weight, bias, tuple(shape), float(eps), rms, False, result_dtype(x, weight, dtype_rule), x.dtype)
    return norm_from_output.record(ctx, *args)[0] if memory_efficient else norm.record(ctx, *args)


class FusedLayerNormAffineFunction(NormFunction):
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
        return record(ctx, input, weight, bias, normalized_shape, eps, False, "input", memory_efficient)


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
        return record(ctx, input, weight, bias, normalized_shape, eps, False, "weight", memory_efficient)


class FusedLayerNormFunction(NormFunction):
    """LayerNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return record(ctx, input, None, None, normalized_shape, eps, False, "input", memory_efficient)


class FusedRMSNormAffineFunction(NormFunction):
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
        return record(ctx, input, weight, None, normalized_shape, eps, True, "input", memory_efficient)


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
        return record(ctx, input, weight, None, normalized_shape, eps, True, "weight", memory_efficient)


class FusedRMSNormFunction(NormFunction):
    """RMSNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return record(ctx, input, None, None, normalized_shape, eps, True, "input", memory_efficient)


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


def manual_rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    """RMSNorm in torch's operators: in a 16-bit weight's dtype, and otherwise in float32 or wider."""
    check(input, weight, None, normalized_shape)
    if weight is not None and weight.dtype in HALVES:
        dtype = weight.dtype
    else:
        dtype = compute_dtype(each.dtype for each in (input, weight) if each is not None)
    return reference.normalize(input, weight, None, list(normalized_shape), eps, True, False, dtype)
