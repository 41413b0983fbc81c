"""Apex's four forms of rotary embedding, checked and reduced to the arguments of our op."""

from __future__ import annotations

from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from apogee._ops import rotary
from apogee._ops.define import can_read
from apogee._runtime.tensors import FLOATS, HALVES, compute_dtype

Rotation = Tuple[Tensor, Tensor, Tensor, Optional[Tensor], int, Tuple[int, ...]]  # t, cos, sin, bounds, parts, order
_IN_ORDER, _TRANSPOSED = (0, 1, 2), (1, 0, 2)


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
    angles = freqs
    if t.dtype is torch.float64 or freqs.dtype in HALVES:
        angles = angles.to(compute_dtype([t.dtype]))
    return angles.cos(), angles.sin()


def from_angles(t: Tensor, freqs: Tensor, transposed: bool) -> Rotation:
    _check_table("freqs", freqs, t, False)
    return (t, *_tables(freqs, t), None, 1, _TRANSPOSED if transposed else _IN_ORDER)


def from_tables(t: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Rotation:
    _check_table("cos", cos, t, False)
    _check_table("sin", sin, t, False)
    _check_pair("cos and sin", cos, sin)
    return t, cos, sin, None, 1, _TRANSPOSED if transposed else _IN_ORDER


def for_packed(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Rotation:
    _check_table("freqs", freqs, t, True)
    is_list = cu_seqlens.dim() == 1 and cu_seqlens.shape[0] > 0 and cu_seqlens.dtype in (torch.int32, torch.int64)
    if not is_list or cu_seqlens.device != t.device:
        raise RuntimeError(
            f"cu_seqlens must be [sequences + 1] of int32 or int64 on {t.device}, "
            f"not {list(cu_seqlens.shape)} of {cu_seqlens.dtype} on {cu_seqlens.device}."
        )
    if can_read(cu_seqlens):
        lengths = cu_seqlens[1:] - cu_seqlens[:-1]
        if cu_seqlens[0] < 0 or (lengths < 0).any():
            raise RuntimeError("cu_seqlens must not be negative or decrease.")
        if (lengths > freqs.shape[0]).any():
            raise RuntimeError(f"freqs has {freqs.shape[0]} positions, but a sequence has {int(lengths.max())} tokens.")
    return (t.unsqueeze(1), *_tables(freqs, t), cu_seqlens, 1, _IN_ORDER)


def _image_table(by_row: Tensor, by_column: Tensor, height: int, width: int, t: Tensor) -> Tensor:
    grid, wide = (height, width, by_row.shape[3]), compute_dtype([t.dtype])
    halves = [by_row[0, :height].to(wide).expand(grid), by_column[0, :width, 0].to(wide).expand(grid)]
    return torch.cat(halves, 2).reshape(1, height * width, 1, 2 * grid[2])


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
    return t, cos, sin, None, 2, _IN_ORDER


def rotate(rotation: Rotation, ctx: Any = None, adjoint: bool = False) -> Tensor:
    """With a `ctx`, as the forward of a Function whose backward calls `input_gradient`."""
    t, cos, sin, bounds, *options = rotation
    if ctx is None:
        result = rotary.rotate(t, None, cos, sin, bounds, *options, adjoint)[0]
    elif any(ctx.needs_input_grad[1:]):
        raise RuntimeError("A subclass of this Function gives its angles no gradient. Call the functional form.")
    else:
        result = rotary.op.record(ctx, t, None, cos, sin, bounds, *options, adjoint)[0]
    return result if bounds is None else result.squeeze(1)


def input_gradient(ctx: Any, grad: Tensor) -> Tensor:
    is_packed = grad.dim() == 3
    found = rotary.op.gradients(ctx, [grad.unsqueeze(1) if is_packed else grad, None])[0]
    return found.squeeze(1) if is_packed else found


def rotate_untracked(rotation: Rotation, adjoint: bool) -> Tensor:
    """The forward pass, or with `adjoint` the backward pass, with no autograd graph."""
    with torch.no_grad():
        return rotate(rotation, None, adjoint)
