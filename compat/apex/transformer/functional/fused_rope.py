"""The rotary Functions and functional forms of `apex.transformer.functional`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex import _function
from apex.transformer.functional import _rotations as ops


class _Rotation(_function.ApexFunction):
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:  # type: ignore[override]
        return _function.padded(ctx, ops.input_gradient(ctx, grad_output))


class FusedRoPEFunc(_Rotation):
    @staticmethod
    def forward(ctx: Any, t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
        return ops.rotate(ops.from_angles(t, freqs, transpose_output_memory), ctx)


class FusedRoPECachedFunc(_Rotation):
    @staticmethod
    def forward(ctx: Any, t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False) -> Tensor:
        return ops.rotate(ops.from_tables(t, cos_, sin_, transpose_output_memory), ctx)


class FusedRoPETHDFunc(_Rotation):
    @staticmethod
    def forward(ctx: Any, t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
        return ops.rotate(ops.for_packed(t, cu_seqlens, freqs), ctx)


class FusedRoPE2DFunc(_Rotation):
    @staticmethod
    def forward(
        ctx: Any, t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
    ) -> Tensor:
        return ops.rotate(ops.for_image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w), ctx)


def fused_apply_rotary_pos_emb(t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
    """Rotate `t` [length, batch, heads, d] by the angles `freqs` [length, 1, 1, at most d]."""
    return ops.rotate(ops.from_angles(t, freqs, transpose_output_memory))


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Rotate `t` [length, batch, heads, d] by cosines and sines [length, 1, 1, at most d]."""
    return ops.rotate(ops.from_tables(t, cos_, sin_, transpose_output_memory))


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Rotate packed sequences [tokens, heads, d]. The position restarts at each entry of `cu_seqlens`."""
    return ops.rotate(ops.for_packed(t, cu_seqlens, freqs))


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotate `t` [batch, img_h * img_w, heads, d]: half of the features by the row, and half by the column."""
    if t.dim() == 4 and t.shape[1] != img_h * img_w:
        raise AssertionError(f"t has {t.shape[1]} positions, but the image is {img_h} by {img_w}.")
    if cos_h.shape != sin_h.shape or cos_w.shape != sin_w.shape:
        raise AssertionError("cos_h must have the shape of sin_h, and cos_w that of sin_w.")
    return ops.rotate(ops.for_image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w))
