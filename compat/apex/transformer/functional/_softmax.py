"""Apex's conventions for the arguments of softmax, which its Functions and its extension modules share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops import softmax as op
from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import is_compiling


def _check_rank(name: str, x: Tensor, causal: bool) -> None:
    if x.dim() != (3 if causal else 4) or (causal and x.shape[1] != x.shape[2]):
        wanted = "[matrices, length, length]" if causal else "[batch, heads, queries, keys]"
        raise RuntimeError(f"Softmax's {name} must have shape {wanted}, not {list(x.shape)}.")


def _check_scale(scale: Any) -> None:
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise RuntimeError(f"Softmax's scale must be one number, not a tensor of shape {list(scale.shape)}.")


def _number(scale: Any) -> float:
    _check_scale(scale)
    return float(scale.detach() if isinstance(scale, Tensor) else scale)


def of_any_rank(ctx: Any, x: Tensor, mask: Tensor | None, scale: Any, causal: bool) -> Tensor:
    """Any value but zero in the mask hides a key."""
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        mask = mask != 0
    if ctx is None and isinstance(scale, Tensor) and is_compiling():  # which cannot read it
        _check_scale(scale)
        scores = x.to(compute_dtype([x.dtype])) * scale.detach().reshape(())
        return op.softmax.by_formula(scores, mask, 1.0, causal).to(x.dtype)
    return op.softmax.record(ctx, x, mask, _number(scale), causal)


def record(ctx: Any, x: Tensor, mask: Tensor | None, scale: Any, causal: bool) -> Tensor:
    _check_rank("input", x, causal)
    return of_any_rank(ctx, x, mask, scale, causal)


def forward(x: Tensor, mask: Tensor | None, scale: Any, causal: bool) -> Tensor:
    """The probabilities, with no autograd graph."""
    with torch.no_grad():
        return record(None, x, mask, scale, causal)


def backward(grad: Tensor, probabilities: Tensor, scale: Any, causal: bool) -> Any:
    """The gradient of the scores, with no autograd graph."""
    _check_rank("softmax_results", probabilities, causal)
    with torch.no_grad():
        return op.backward(grad, probabilities, _number(scale), causal)[0]


def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
    """The rows in one block of Apex's kernel. Ours have no such limit, but clients choose their path by it."""
    for longest, rows in ((1, 256), (2, 128), (4, 64), (8, 32), (16, 16), (128, 8)):
        if sk <= longest:
            return rows
    return 4
