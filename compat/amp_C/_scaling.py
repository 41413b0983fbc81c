"""The scaling and norm functions of Apex's `amp_C`. `docs/multi_tensor.md` describes them."""

from __future__ import annotations

import torch
from torch import Tensor

from amp_C._arguments import Call, TensorLists, check_call, require_tensor
from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import prepare_scalars
from apogee._multi_tensor.tracing import Cell, Input, Job, Rows
from apogee._multi_tensor.values import Value, where
from apogee._runtime.tensors import Scalar


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Scalar) -> None:
    """[x, out]: out = x * scale. Sets the flag if x holds inf or NaN."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [2], written=[1], sparse=[0, 1], counters=True)
    call.scalars(scale=scale)
    call.plan.run(jobs.scale, scale, Cell(noop_flag))
    call.plan.share_flag(noop_flag)


def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, a: Scalar, b: Scalar, arg_to_check: int
) -> None:
    """[x, y, out]: out = a * x + b * y. Sets the flag on inf or NaN in x (0), in y (1) or in either (-1)."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3], written=[2], sparse=[0, 1, 2], counters=True)
    call.scalars(a=a, b=b)
    flags = (Cell(noop_flag) if arg_to_check in (-1, position) else None for position in (0, 1))
    call.plan.run(jobs.axpby, a, b, *flags)
    call.plan.share_flag(noop_flag)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """[x]: the 2-norm of all tensors, and of each if asked. Sets the flag if a norm is inf or NaN."""
    return _norms(check_call(chunk_size, noop_flag, tensor_lists, [1], sparse=[0], counters=True), 1.0, per_tensor)


multi_tensor_l2norm_mp = multi_tensor_l2norm


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """[x]: the norms of x * inv_scale. x is left as it is."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [1], sparse=[0], counters=True)
    call.device_scalars(inv_scale=inv_scale)
    return _norms(call, inv_scale, per_tensor)


def multi_tensor_l2norm_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Scalar, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """[x, out]: out = x * scale. Returns the norms of x."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [2], written=[1], sparse=[0, 1], counters=True)
    call.scalars(scale=scale)
    return _norms(call, scale, per_tensor, _measure_and_scale)


def _measure_and_scale(rows: Rows, factor: Value) -> None:
    jobs.scale(rows, factor)
    rows.total(next(iter(rows)).load())


def _norms(call: Call, factor: Scalar, per_tensor: bool | None, job: Job = jobs.measure) -> tuple[Tensor, Tensor]:
    squares = call.plan.run(job, factor)[0] if call.plan.count else call.flag.new_zeros(0, dtype=torch.float32)
    return jobs.total_norm(squares, call.flag).view(1), squares.sqrt() if per_tensor else squares.new_empty(0)


def _adjust_scale(
    _: Rows, scale: Input, growth: Input, patience: Input, found_inf: Value, growth_factor: Value,
    backoff_factor: Value, growth_interval: Value, hysteresis: Value,
) -> None:  # fmt: skip
    """Shrink the scale once the patience for overflows is spent, and grow it after a run of clean steps."""
    overflow = found_inf > 0
    due = (growth + 1 == growth_interval) & ~overflow
    grown, shrunk = ((scale * factor).rounded(torch.float32) for factor in (growth_factor, backoff_factor))
    shrunk = where(shrunk < torch.finfo(torch.float32).tiny, 0.0, shrunk)
    scale.assign(where(overflow & (patience <= 1), shrunk, where(due & grown.isfinite(), grown, scale)))
    growth.assign(where(overflow | due, 0, growth + 1))
    patience.assign(where(overflow, patience - 1, hysteresis))


def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """Update a dynamic loss scale and its two counters in place, on their device. Returns `current_scale`."""
    require_tensor("current_scale", current_scale, 1, None, [torch.float32])
    require_tensor("growth_tracker", growth_tracker, 1, current_scale.device, [torch.int32])
    require_tensor("hysteresis_tracker", hysteresis_tracker, 1, current_scale.device, [torch.int32])
    require_tensor("found_inf", found_inf, 1, current_scale.device)
    state = map(Cell, (current_scale, growth_tracker, hysteresis_tracker, found_inf))
    rule = (float(growth_factor), float(backoff_factor), int(growth_interval), int(hysteresis))
    prepare_scalars(_adjust_scale, current_scale.device, *state, *rule)()
    return current_scale
