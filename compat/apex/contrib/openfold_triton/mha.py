"""OpenFold's attention: softmax(q @ k^T / sqrt(d) + bias + (mask - 1) * inf) @ v, with any leading dimensions."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._composed import Composed
from apex.contrib._attention import attend
from apogee._runtime.tensors import compute_dtype

_enabled = False
# By (heads, length, features), the numbers of rows for which Apex has a schedule: in training, and in inference.
_SCHEDULES = {
    (4, 256, 16): ((32, 64, 128, 256), (32, 64, 128, 256)),
    (4, 256, 32): ((32, 64, 128, 256), (32, 64, 256)),
    (8, 128, 32): ((32, 64, 128, 256), ()),
    (8, 256, 32): ((16, 32, 64, 128), (16, 32, 64)),
}


def enable() -> None:
    """A flag for clients. Nothing here reads it."""
    global _enabled
    _enabled = True


def disable() -> None:
    global _enabled
    _enabled = False


def is_enabled() -> bool:
    return _enabled


def CanSchTriMHA(in_shape: Sequence[int], has_bias: bool = True, inf: float = 1e9, training: bool = True) -> bool:
    """Apex's answer, so that clients take the same path as there. `AttnTri` itself takes any shape."""
    if not has_bias or inf != 1e9 or len(in_shape) != 5 or in_shape[0] != 1:
        return False
    _, rows, heads, length, features = in_shape
    return rows in _SCHEDULES.get((heads, length, features), ((), ()))[not training]


def _mask_term(mask: Tensor, inf: float, dtype: torch.dtype) -> Tensor:
    """Less each row's largest, which softmax ignores. Else `inf` would swallow a row that is all masked."""
    shares = mask.to(compute_dtype([dtype]))
    shifted = shares - shares.detach().amax(-1, keepdim=True)
    return (shifted * min(inf, torch.finfo(shares.dtype).max)).clamp(min=torch.finfo(dtype).min / 2).to(dtype)


def AttnBiasJIT(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None, inf: float
) -> Tensor:
    """`mask` is 1 where a key is kept. It and `bias` broadcast to the scores."""
    term = None if bias is None else bias.to(query.dtype)
    if mask is not None:
        masking = _mask_term(mask, inf, query.dtype)
        term = masking if term is None else term + masking
    leading = torch.broadcast_shapes(*(each.shape[:-2] for each in (query, key, value, term) if each is not None))

    def in_four_dimensions(tensor: Tensor) -> Tensor:  # as the fused kernels need
        shape = (1, 1, *leading, *tensor.shape[-2:])
        # New dimensions come from a view, since `expand` would sum over them in the backward.
        return tensor[(None,) * (len(shape) - tensor.dim())].expand(shape).flatten(0, -4)

    term = None if term is None else in_four_dimensions(torch.atleast_2d(term))
    query, key, value = map(in_four_dimensions, (query, key, value))
    output = attend(query, key, value, term, query.shape[-1] ** -0.5, 0.0)
    return output.reshape(*leading, *output.shape[-2:])


def AttnNoBiasJIT(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, inf: float) -> Tensor:
    return AttnBiasJIT(query, key, value, mask, None, inf)


class FusedAttenionCoreFunc(Composed):  # spelt as in Apex
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, bias: Tensor | None = None,
        inf: float = 1e9, is_training: bool = True,
    ) -> Tensor:  # fmt: skip
        output = AttnBiasJIT(q, k, v, None if mask is None else mask != 0, bias, inf)
        return output.reshape(*q.shape[:-1], v.shape[-1]).to(q.dtype)


AttnTri = FusedAttenionCoreFunc.apply
