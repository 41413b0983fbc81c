"""The scaling and norm functions of Apex's `amp_C`. `docs/multi_tensor.md` describes them."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.ops.arguments import Call, TensorLists, check_call, require_tensor
from apogee.ops.dispatch import choose
from apogee.ops.vector_norm import summarize
from apogee.portable import loss_scale, vector_norm
from apogee.portable import scale as scaling
from apogee.runtime.rules import HysteresisRule, Scalar


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Scalar) -> None:
    """[x, out]: out = x * scale. Sets the flag if x holds inf or NaN."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [2], written=[1], sparse=[0, 1])
    call.scalars(scale=scale)
    call.plan.run(scaling.scale, scale, flag=noop_flag)


def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, a: Scalar, b: Scalar, arg_to_check: int
) -> None:
    """[x, y, out]: out = a * x + b * y. Sets the flag on inf or NaN in x (0), in y (1) or in either (-1)."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3], written=[2], sparse=[0, 1, 2])
    call.scalars(a=a, b=b)
    flags = tuple(noop_flag if arg_to_check in (-1, position) else None for position in (0, 1))
    call.plan.run(scaling.axpby, a, b, flags=flags)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """[x]: the 2-norm of all tensors, and of each if asked. Sets the flag if a norm is inf or NaN."""
    return _norms(check_call(chunk_size, noop_flag, tensor_lists, [1], sparse=[0]), 1.0, per_tensor)


multi_tensor_l2norm_mp = multi_tensor_l2norm


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """[x]: the norms of x * inv_scale. x is left as it is."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [1], sparse=[0])
    call.device_scalars(inv_scale=inv_scale)
    return _norms(call, inv_scale, per_tensor)


def multi_tensor_l2norm_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Scalar, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """[x, out]: out = x * scale. Returns the norms of x."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [2], written=[1], sparse=[0, 1])
    call.scalars(scale=scale)
    return _norms(call, scale, per_tensor)


def _norms(call: Call, factor: Scalar, per_tensor: bool | None) -> tuple[Tensor, Tensor]:
    totals = call.plan.run(vector_norm.row_totals, factor)
    squares = call.plan.join(totals, call.flag.device, ordered=bool(per_tensor))
    return summarize(squares, flag=call.flag)[:1], squares.sqrt() if per_tensor else squares.new_empty(0)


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
    rule = HysteresisRule(float(growth_factor), float(backoff_factor), int(growth_interval), int(hysteresis))
    state = (current_scale, growth_tracker, hysteresis_tracker, found_inf)
    choose(loss_scale.update, *state)(*state, rule)
    return current_scale
