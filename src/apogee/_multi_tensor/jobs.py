"""Scaled copies, sums and norms."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from apogee._multi_tensor import across_shards
from apogee._multi_tensor.batch import norm
from apogee._multi_tensor.plan import Plan, prepare_scalars
from apogee._multi_tensor.tracing import Cell, Input, Rows, Summed
from apogee._multi_tensor.values import Value
from apogee._runtime.tensors import Scalar, compute_dtype, to_device

_CLIP_EPS = 1e-6  # added to the norm, as torch does


def scale(rows: Rows, factor: Value, flag: Input | None = None, skip: Value | None = None) -> None:
    """[x, out]: out = x * factor, or [x] in place. The flag is set if x holds inf or NaN."""
    source, *targets = rows
    if flag is not None:
        flag.set_unless_finite(source.load())
    elif not targets and rows.path == "kernel":  # as when clipping has nothing to do
        skip = factor == 1
    rows.skip_if(skip)
    (targets or [source])[0].store(source.load() * factor)


def axpby(rows: Rows, a: Value, b: Value, x_flag: Input | None = None, y_flag: Input | None = None) -> None:
    """[x, y, out]: out = a * x + b * y, or [x, y] into x. Each flag is set if its list holds inf or NaN."""
    xs, ys, *targets = rows
    for flag, column in ((x_flag, xs), (y_flag, ys)):
        if flag is not None:
            flag.set_unless_finite(column.load())
    (targets or [xs])[0].store(a * xs.load() + b * ys.load())


def measure(rows: Rows, factor: Value, largest: bool = False) -> None:
    """Totals of the first list times `factor`."""
    rows.total(next(iter(rows)).load() * factor, largest)


def row_totals(plan: Plan, device: torch.device, factor: Scalar = 1.0, largest: bool = False) -> Tensor:
    """For each tensor of the first list times `factor`, the sum of squares or the largest magnitude."""
    if not plan.count:
        return torch.zeros(0, dtype=torch.float32, device=device)
    return to_device(plan.run(measure, factor, largest)[0], device)


def row_norms(plan: Plan, order: float) -> Tensor:
    """Each tensor's norm. Kernels serve only the usual orders."""
    if order in (2, math.inf):
        totals = row_totals(plan, plan.home, largest=order != 2)
        return totals.sqrt() if order == 2 else totals
    with torch.no_grad():
        norms = [norm(tensor.to(compute_dtype([tensor.dtype])), order) for tensor in plan.shards[0]]
        stacked = torch.stack([to_device(each, plan.home).to(plan.layout.totals_dtype) for each in norms])
    return stacked if plan.spread is None else across_shards.combine(plan.spread, stacked, order)


def clipping_factor(total_norm: Any, max_norm: Any) -> Any:
    """For tensors, and for a job's values."""
    return (max_norm / (total_norm + _CLIP_EPS)).clamp(max=1.0)


def _summarize(_: Rows, squares: Value, result: Input, flag: Input | None, max_norm: Any, factor: Input | None) -> None:
    total_norm = squares.sqrt()
    result.assign(total_norm)
    if flag is not None:
        flag.set_unless_finite(total_norm)
    if factor is not None:
        factor.assign(clipping_factor(total_norm, max_norm))


def total_norm(squares: Tensor, flag: Tensor | None = None) -> Tensor:
    """The root of their sum. The flag is set if that is inf or NaN."""
    result = squares.new_empty(())
    prepare_scalars(_summarize, squares.device, Summed(squares), Cell(result), cell(flag), None, None)()
    return result


def norm_and_factor(squares: Tensor, max_norm: Scalar) -> tuple[Tensor, Tensor]:
    result, factor = squares.new_empty(()), squares.new_empty(())
    prepare_scalars(_summarize, squares.device, Summed(squares), Cell(result), None, max_norm, Cell(factor))()
    return result, factor


def cell(tensor: Tensor | None) -> Cell | None:
    return None if tensor is None else Cell(tensor)
