"""Apex's extension for rotary embedding."""

from __future__ import annotations

from torch import Tensor

from apex.transformer.functional import _rotations as _ops


def _image(t: Tensor, *tables: Tensor) -> _ops.Rotation:
    if t.dim() != 5:
        raise RuntimeError(f"t must have shape [batch, img_h, img_w, heads, d], not {list(t.shape)}.")
    return _ops.for_image(t.flatten(1, 2), t.shape[1], t.shape[2], *tables)


def forward(t: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return _ops.rotate_untracked(_ops.from_angles(t, freqs, transpose_output), adjoint=False)


def backward(grad: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return _ops.rotate_untracked(_ops.from_angles(grad, freqs, transpose_output), adjoint=True)


def forward_cached(t: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return _ops.rotate_untracked(_ops.from_tables(t, cos, sin, transpose_output), adjoint=False)


def backward_cached(grad: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return _ops.rotate_untracked(_ops.from_tables(grad, cos, sin, transpose_output), adjoint=True)


def forward_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return _ops.rotate_untracked(_ops.for_packed(t, cu_seqlens, freqs), adjoint=False)


def backward_thd(grad: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return _ops.rotate_untracked(_ops.for_packed(grad, cu_seqlens, freqs), adjoint=True)


def forward_2d(t: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    return _ops.rotate_untracked(_image(t, cos_h, sin_h, cos_w, sin_w), adjoint=False)


def backward_2d(grad: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    return _ops.rotate_untracked(_image(grad, cos_h, sin_h, cos_w, sin_w), adjoint=True)
