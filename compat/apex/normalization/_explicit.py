"""LayerNorm and RMSNorm for callers that hold the statistics themselves, between the forward and the backward."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops import layer_norm as op
from apogee._ops import registry
from apogee._ops.checks import check_float
from apogee._ops.layer_norm.reference import width_of_rows
from apogee._runtime.tensors import compute_dtype
from apogee.nn._norms import result_dtype


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float, rms: bool, dtype_rule: str
) -> list[Any]:
    """[y, mean, invvar], without the mean if `rms`. No graph is recorded."""
    dtypes = result_dtype(x, weight, dtype_rule), x.dtype
    with torch.no_grad():
        y, invvar, mean = op.norm.forward(x, weight, bias, tuple(shape), float(eps), rms, False, *dtypes)
    return [y, invvar] if rms else [y, mean, invvar]


def differentiable_forward(
    x: Tensor, weight: Any, bias: Any, shape: Sequence[int], eps: float, rms: bool, from_output: bool
) -> tuple[Any, ...]:
    """The same through the registered operator, so that y has a gradient."""
    norm = op.norm_from_output if from_output else op.norm
    y, invvar, mean = norm.as_operator(x, weight, bias, tuple(shape), eps, rms, False, x.dtype, x.dtype)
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
    op.check(saved, weight, bias, shape)
    check_float("The gradient", dy, saved.shape, saved.device)
    rows = width_of_rows(saved.shape[: -len(shape)])
    wide = compute_dtype(each.dtype for each in (dy, saved, invvar, weight, bias) if each is not None)

    def statistic(name: str, value: Tensor | None) -> Tensor:
        if value is None or value.numel() != rows or value.device != saved.device:
            found = None if value is None else f"shape {list(value.shape)} on {value.device}"
            raise RuntimeError(f"Expected {name} of shape [{rows}] on {saved.device}, not {found}.")
        return value.reshape(rows).to(wide)

    with torch.no_grad():
        statistics = statistic("invvar", invvar), None if rms or from_output else statistic("mean", mean)
        options = tuple(shape), float(eps), rms, False, saved.dtype, bool(from_output)
        args = (dy, saved, weight, bias, *statistics, *options, weight is not None, bias is not None)
        results = registry.call(op.backward.operator, args) if registered else op.backward(*args)
    return [result for result in results if result is not None]
