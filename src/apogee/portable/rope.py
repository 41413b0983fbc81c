"""Rotary embedding: u * cos + (-u2, u1) * sin for the halves (u1, u2) of the leading features u.

The tables, each product and the sum are all rounded to the dtype of `t`, as in the eager formula of most models.

The tables are [positions, 1, 1, width]. `t` is [positions, batch, heads, features]; with `cu_seqlens` it is
[tokens, heads, features]; with `image` it is [batch, positions, heads, features], and each half of the features turns
as a vector of its own. `adjoint` gives the transposed map, which is the backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor


def empty_result(t: Tensor, transposed: bool) -> Tensor:
    """Contiguous, or with `transposed` contiguous once the first two dimensions are swapped."""
    if not transposed:
        return t.new_empty(t.shape)
    row = t.shape[2] * t.shape[3]
    return t.new_empty_strided(t.shape, (row, t.shape[0] * row, t.shape[3], 1))


def _swap_halves(u: Tensor) -> Tensor:
    # Autocast refuses `cat` and `roll` on the 16-bit dtype that is not its own.
    return u.reshape(*u.shape[:-1], 2, u.shape[-1] // 2).flip(-2).flatten(-2)


def _turn(u: Tensor, cos: Tensor, sin: Tensor, adjoint: bool) -> Tensor:
    half = u.shape[-1] // 2
    signed = torch.where(torch.arange(2 * half, device=u.device) < half, -sin, sin)
    cos, signed = cos.to(u.dtype), signed.to(u.dtype)
    return u * cos + (_swap_halves(u * signed) if adjoint else _swap_halves(u) * signed)


def _turn_packed(u: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor, adjoint: bool) -> Tensor:
    tokens, bounds = torch.arange(u.shape[0], device=u.device), cu_seqlens.long().contiguous()
    passed = torch.searchsorted(bounds, tokens, right=True)
    positions = tokens - bounds[(passed - 1).clamp(min=0)]
    inside = (passed > 0) & (passed < bounds.shape[0])
    rows = positions.clamp(0, cos.shape[0] - 1)
    cos = cos[rows, 0].masked_fill((inside & (rows != positions))[:, None, None], float("nan"))
    turned, inside = _turn(u, cos, sin[rows, 0], adjoint), inside[:, None, None]
    if u.is_cuda or u.dtype not in (torch.float16, torch.bfloat16):
        return torch.where(inside, turned, u)
    return torch.where(inside, turned.float(), u.float())  # older torch has no 16-bit `where` on a CPU


def rotate(
    t: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None, image: bool, transposed: bool, adjoint: bool
) -> Tensor:
    result, width = empty_result(t, transposed), cos.shape[3]
    if cos.dtype in (torch.float16, torch.bfloat16):
        cos, sin = cos.float(), sin.float()
    if image:
        for part in (slice(0, width // 2), slice(width // 2, width)):
            result[..., part] = _turn(t[..., part], cos[:, 0, :, part], sin[:, 0, :, part], adjoint)
    elif cu_seqlens is None:
        result[..., :width] = _turn(t[..., :width], cos, sin, adjoint)
    else:
        result[..., :width] = _turn_packed(t[..., :width], cos, sin, cu_seqlens, adjoint)
    if width < t.shape[-1]:
        result[..., width:] = t[..., width:]
    return result
