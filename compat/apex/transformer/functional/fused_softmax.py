from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex import _function
from apex._autocast_utils import _cast_if_autocast_enabled
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import _softmax
from apogee._ops.softmax import reference as _reference

_MaskFunction = Callable[[Tensor, Tensor], Tensor]


class ScaledSoftmax(_function.ApexFunction):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return _softmax.record(ctx, inputs, None, scale, False)


class ScaledUpperTriangMaskedSoftmax(_function.ApexFunction):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return _softmax.record(ctx, inputs, None, scale, True)


class ScaledMaskedSoftmax(_function.ApexFunction):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor, scale: float) -> Tensor:
        return _softmax.record(ctx, inputs, mask, scale, False)


class GenericScaledMaskedSoftmax(ScaledMaskedSoftmax):
    """The same op, since no length is special here."""


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """softmax(scale * inputs) for [batch, heads, queries, keys]. Keys get 0 where the mask is not zero."""
    return _softmax.record(None, _cast_if_autocast_enabled(inputs)[0], mask, scale, False)


def generic_scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return scaled_masked_softmax(inputs, mask, scale)


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: Any, scale: float) -> Tensor:
    """softmax(scale * inputs) for [batch, heads, length, length]. Keys after their query get 0.

    So do those that the second argument hides, if it is a mask and not None.
    """
    if inputs.dim() != 4 or inputs.shape[2] != inputs.shape[3]:
        raise AssertionError(f"Causal inputs must have shape [batch, heads, length, length], not {list(inputs.shape)}.")
    return _softmax.of_any_rank(None, _cast_if_autocast_enabled(inputs)[0], _, scale, True)


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scale, mask and softmax in one kernel, for the shapes that Apex fuses. The others go through `mask_func`."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: _MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 cannot both be true.")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError("A scale needs softmax_in_fp32=True.")
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale
        if scaled_masked_softmax_fusion:
            if not isinstance(attn_mask_type, AttnMaskType):
                raise ValueError(f"attn_mask_type must be a member of apex's AttnMaskType, not {attn_mask_type!r}.")
            causal = attn_mask_type is AttnMaskType.causal
            self.fused_softmax_func: Any = scaled_upper_triang_masked_softmax if causal else scaled_masked_softmax

    get_batch_per_block = staticmethod(_softmax.get_batch_per_block)

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:
            raise AssertionError(f"The input must have shape [batch, heads, queries, keys], not {list(input.shape)}.")
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Apex's rule, kept because only the other path calls `mask_func`."""
        if not (self.scaled_masked_softmax_fusion and self.input_in_float16 and 16 < sk <= 16384):
            return False
        if sq % 4 != 0 or sk % 4 != 0 or b * np % 4 != 0:
            return False
        rows = b * np if self.attn_mask_type is AttnMaskType.causal else sq
        return rows % self.get_batch_per_block(sq, sk, b, np) == 0

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        return self.fused_softmax_func(input, mask, 1.0 if self.scale is None else self.scale)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        widen = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widen else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            scores = self.mask_func(scores, mask)
        if self.attn_mask_type is AttnMaskType.causal:
            if input.shape[2] > input.shape[3]:
                raise AssertionError(f"A causal input of shape {list(input.shape)} has more queries than keys.")
            scores = scores.masked_fill(_reference.future_keys(scores), -float("inf"))
        probabilities = torch.nn.functional.softmax(scores, -1)
        return probabilities.to(torch.float16 if self.input_in_fp16 else torch.bfloat16) if widen else probabilities


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """The padding form, fused for every shape and dtype."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: _MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        fusion, padding = scaled_masked_softmax_fusion, AttnMaskType.padding
        super().__init__(input_in_fp16, input_in_bf16, padding, fusion, mask_func, softmax_in_fp32, scale)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        return bool(self.scaled_masked_softmax_fusion) and sk > 0
