"""Rotary embedding: u * cos + (-u2, u1) * sin for the halves (u1, u2) of the leading features u, rounded once.

Tensors have four dimensions, with the features last, and the tables broadcast over the other three.
- With `parts` above 1, each of that many stretches of the tables' width turns as a vector of its own.
- With `bounds`, the first dimension holds packed sequences, and the position restarts at each bound. Tokens outside
  all sequences are copied, and those beyond the tables become NaN.
- `adjoint` gives the transposed map, which is the backward pass.
- `order` lists the result's first three dimensions, from the outermost in memory.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype


def _turn(u: Tensor, cos: Tensor, sin: Tensor, parts: int, adjoint: bool) -> Tensor:
    half = u.shape[3] // (2 * parts)
    (first, second), (sin_first, sin_second) = (t.reshape(*t.shape[:3], parts, 2, half).unbind(4) for t in (u, sin))
    crossed = (second * sin_second, -first * sin_first) if adjoint else (-second * sin_first, first * sin_second)
    return u * cos + torch.stack(crossed, 4).reshape(u.shape)


def _rotate(
    t: Tensor, cos: Tensor, sin: Tensor, bounds: Tensor | None, parts: int, order: Sequence[int], adjoint: bool
) -> Tensor:
    width, wide = cos.shape[3], compute_dtype([t.dtype])
    u, cos, sin = t.narrow(3, 0, width).to(wide), cos.to(wide), sin.to(wide)
    if bounds is None or t.shape[0] == 0:
        turned = _turn(u, cos if bounds is None else cos[:0], sin if bounds is None else sin[:0], parts, adjoint)
    else:
        tokens, bounds = torch.arange(t.shape[0], device=t.device), bounds.long().contiguous()
        passed = torch.searchsorted(bounds, tokens, right=True)
        positions = tokens - bounds[(passed - 1).clamp(min=0)]
        inside, rows = (passed > 0) & (passed < bounds.shape[0]), positions.clamp(0, cos.shape[0] - 1)
        cos = cos[rows].masked_fill((inside & (rows != positions))[:, None, None, None], float("nan"))
        turned = torch.where(inside[:, None, None, None], _turn(u, cos, sin[rows], parts, adjoint), u)
    result = turned.to(t.dtype) if width == t.shape[3] else torch.cat([turned.to(t.dtype), t[..., width:]], 3)
    return result.permute(*order, 3).contiguous().permute(*(list(order).index(dim) for dim in range(3)), 3)


def rotate(first: Tensor, second: Tensor | None, *others: Any) -> tuple[Tensor, Tensor | None]:
    return _rotate(first, *others), None if second is None else _rotate(second, *others)
