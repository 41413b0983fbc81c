"""Rotary embedding. Each of its four forms is checked and reduced to the arguments of `portable.rope.rotate`."""

from __future__ import annotations

from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from apogee._runtime.tensors import FLOATS, HALVES
from apogee._runtime.versions import HAS_CUSTOM_OPS
from apogee.ops import dispatch
from apogee.ops.routes import EAGER, PLAIN, route
from apogee.portable import rope as portable

Rotation = Tuple[Tensor, Tensor, Tensor, Optional[Tensor], bool, bool]  # t, cos, sin, cu_seqlens, image, transposed


def _check(name: str, tensor: Tensor, t: Tensor, fits: bool, wanted: str) -> None:
    if tensor.dtype not in FLOATS:
        raise RuntimeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}.")
    if tensor.device != t.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but t is on {t.device}.")
    if not fits:
        context = "" if tensor is t else f", for a t of shape {list(t.shape)}"
        raise RuntimeError(f"{name} must have shape {wanted}, not {list(tensor.shape)}{context}.")


def _check_table(name: str, table: Tensor, t: Tensor, packed: bool) -> None:
    _check("t", t, t, t.dim() == (3 if packed else 4), "[tokens, heads, d]" if packed else "[length, batch, heads, d]")
    fits = table.dim() == 4 and table.shape[1] == 1 and table.shape[2] == 1
    fits = fits and table.shape[3] <= t.shape[-1] and table.shape[3] % 2 == 0
    fits = fits and (table.shape[0] > 0 or t.shape[0] == 0 if packed else table.shape[0] == t.shape[0])
    _check(name, table, t, fits, "[length, 1, 1, an even width of at most d]")


def _check_pair(names: str, cos: Tensor, sin: Tensor) -> None:
    if cos.shape != sin.shape or cos.dtype != sin.dtype:
        raise RuntimeError(f"{names} differ: {list(cos.shape)} of {cos.dtype}, and {list(sin.shape)} of {sin.dtype}.")


def _tables(freqs: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    angles = freqs.detach() if freqs.requires_grad else freqs
    if t.dtype is torch.float64 or freqs.dtype in HALVES:
        angles = angles.to(torch.promote_types(t.dtype, torch.float32))
    return angles.cos(), angles.sin()


def from_angles(t: Tensor, freqs: Tensor, transposed: bool) -> Rotation:
    _check_table("freqs", freqs, t, False)
    return (t, *_tables(freqs, t), None, False, bool(transposed))


def from_tables(t: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Rotation:
    _check_table("cos", cos, t, False)
    _check_table("sin", sin, t, False)
    _check_pair("cos and sin", cos, sin)
    return t, cos.detach(), sin.detach(), None, False, bool(transposed)


def for_packed(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Rotation:
    _check_table("freqs", freqs, t, True)
    is_list = cu_seqlens.dim() == 1 and cu_seqlens.shape[0] > 0 and cu_seqlens.dtype in (torch.int32, torch.int64)
    if not is_list or cu_seqlens.device != t.device:
        raise RuntimeError(
            f"cu_seqlens must be [sequences + 1] of int32 or int64 on {t.device}, "
            f"not {list(cu_seqlens.shape)} of {cu_seqlens.dtype} on {cu_seqlens.device}."
        )
    if t.device.type == "cpu" and route(t, cu_seqlens) == EAGER:  # elsewhere reading would wait, or cannot be traced
        lengths = cu_seqlens[1:] - cu_seqlens[:-1]
        if cu_seqlens[0] < 0 or (lengths < 0).any():
            raise RuntimeError("cu_seqlens must not be negative or decrease.")
        if (lengths > freqs.shape[0]).any():
            raise RuntimeError(f"freqs has {freqs.shape[0]} positions, but a sequence has {int(lengths.max())} tokens.")
    return (t, *_tables(freqs, t), cu_seqlens, False, False)


def _image_table(by_row: Tensor, by_column: Tensor, height: int, width: int, t: Tensor) -> Tensor:
    half = by_row.shape[3]
    table = t.new_empty(height, width, 2 * half)
    table[..., :half] = by_row.detach()[0, :height]
    table[..., half:] = by_column.detach()[0, :width, 0]
    return table.view(height * width, 1, 1, 2 * half)


def for_image(
    t: Tensor, height: int, width: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Rotation:
    fits = t.dim() == 4 and t.shape[1] == height * width and t.shape[3] % 4 == 0
    _check("t", t, t, fits, "[batch, img_h * img_w, heads, a multiple of 4]")
    tables = (("cos_h", cos_h, height), ("sin_h", sin_h, height), ("cos_w", cos_w, width), ("sin_w", sin_w, width))
    for name, table, least in tables:
        fits = table.dim() == 4 and table.shape[0] == 1 and table.shape[1] >= least and table.shape[2] == 1
        _check(name, table, t, fits and 2 * table.shape[3] == t.shape[3], "[1, at least the image's side, 1, d / 2]")
    _check_pair("cos_h and sin_h", cos_h, sin_h)
    _check_pair("cos_w and sin_w", cos_w, sin_w)
    cos, sin = _image_table(cos_h, cos_w, height, width, t), _image_table(sin_h, sin_w, height, width, t)
    return t, cos, sin, None, True, False


def _route(t: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None, *unused: Any) -> str:
    return PLAIN if t.numel() == 0 or cos.numel() == 0 else route(t, cos, sin, cu_seqlens)


def _run(t: Tensor, *args: Any) -> Tensor:
    return dispatch.choose(portable.rotate, t)(t, *args)


def _rotate(*args: Any) -> Tensor:
    chosen = _route(*args)
    if chosen == EAGER:
        return _Rotate.apply(*args) if torch.is_grad_enabled() else _run(*args)
    return portable.rotate(*args) if chosen == PLAIN else torch.ops.apogee.rope(*args)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    ctx.save_for_backward(*inputs[1:4])
    ctx.image, ctx.transposed, ctx.adjoint = inputs[4:]
    return output


def forward_and_save(ctx: Any, rotation: Rotation) -> Tensor:
    """The forward of an autograd Function whose backward calls `input_gradient`."""
    return _save(ctx, (*rotation, False), _rotate(*rotation, False))


def input_gradient(ctx: Any, grad: Tensor) -> Tensor:
    """The map is linear, so every derivative is the map or its adjoint."""
    return _rotate(grad, *ctx.saved_tensors, ctx.image, ctx.transposed, not ctx.adjoint)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return _save(ctx, args, _run(*args))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (input_gradient(ctx, grads[0]),) + (None,) * 6


if HAS_CUSTOM_OPS:
    _op = torch.library.custom_op(
        "apogee::rope",
        _run,
        mutates_args=(),
        schema="(Tensor t, Tensor cos, Tensor sin, Tensor? cu_seqlens, bool image, bool transposed, bool adjoint)"
        " -> Tensor",
    )
    _op.register_fake(lambda t, cos, sin, cu_seqlens, image, transposed, adjoint: portable.empty_result(t, transposed))
    _op.register_autograd(_Rotate.backward, setup_context=_save)


def rotate(rotation: Rotation) -> Tensor:
    """Differentiable in `t`."""
    return _rotate(*rotation, False)


def rotate_untracked(rotation: Rotation, adjoint: bool) -> Tensor:
    """The forward pass, or with `adjoint` the backward pass, with no autograd graph."""
    with torch.no_grad():
        return _rotate(*rotation, adjoint)
