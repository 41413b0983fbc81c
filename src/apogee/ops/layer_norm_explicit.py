"""LayerNorm and RMSNorm for callers that hold the statistics themselves, between the forward and the backward."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import FLOATS, compute_dtype
from apogee.ops import layer_norm_passes as passes
from apogee.ops.layer_norm import check, result_dtype


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float, rms: bool, dtype_rule: str
) -> list[Any]:
    """[y, mean, invvar], without the mean if `rms`. No graph is recorded."""
    width = check(x, weight, bias, shape)
    with torch.no_grad():
        results = passes.routed_forward(x, weight, bias, float(eps), rms, result_dtype(x, weight, dtype_rule), width)
    return [result for result in results if result is not None]


def differentiable_forward(
    x: Tensor, weight: Any, bias: Any, shape: Sequence[int], eps: float, rms: bool, from_output: bool
) -> tuple[Tensor, ...]:
    """The same through the registered operator, so that y has a gradient."""
    width = check(x, weight, bias, shape)
    y, mean, invvar = torch.ops.apogee.layer_norm(x, weight, bias, eps, rms, x.dtype, width, from_output)
    return (y, invvar) if rms else (y, mean, invvar)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    from_output: bool,
    registered: bool = False,
) -> list[Any]:
    """[dx, dweight, dbias], without those of absent parameters. dx has the dtype of `saved`. No graph is recorded."""
    width = check(saved, weight, bias, shape)
    if dy.shape != saved.shape or dy.device != saved.device or dy.dtype not in FLOATS:
        raise RuntimeError(
            f"Expected a floating gradient of shape {list(saved.shape)} on {saved.device}, "
            f"not {dy.dtype} of shape {list(dy.shape)} on {dy.device}."
        )
    rows = 1
    for size in saved.shape[: -len(shape)]:
        rows *= size
    wide = compute_dtype(each.dtype for each in (dy, saved, invvar, weight, bias) if each is not None)

    def statistic(name: str, value: Tensor | None) -> Tensor:
        if value is None or value.numel() != rows or value.device != saved.device:
            found = None if value is None else f"shape {list(value.shape)} on {value.device}"
            raise RuntimeError(f"Expected {name} of shape [{rows}] on {saved.device}, not {found}.")
        return value.reshape(rows).to(wide)

    with torch.no_grad():
        statistics = None if rms or from_output else statistic("mean", mean), statistic("invvar", invvar)
        options = float(eps), rms, bool(from_output), saved.dtype, width
        results = passes.routed_backward(dy, saved, *statistics, weight, bias, *options, registered=registered)
    return [result for result in results if result is not None]
