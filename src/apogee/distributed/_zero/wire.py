"""New weights on their way through `param_sync_dtype` into every rank's model."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.distributed._zero.layout import Slot, StateBucket, cut, width
from apogee.ops.plan import Plan
from apogee.portable import sharded_adam

_INTEGER_OF_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _copy(sources: list[Tensor], targets: list[Tensor], skip: Tensor | None) -> None:
    if sources:
        Plan([sources, targets]).run(sharded_adam.copy, 1.0, skip=skip)


def _leading_bytes(values: Tensor, dtype: torch.dtype, wire: torch.dtype, kept: int) -> Tensor:
    """The first `kept` bytes of `values` in `dtype`, as integers of `wire`. Of equal widths, the two are views."""
    size = width(dtype)
    bits = values.to(dtype).view(_INTEGER_OF_WIDTH[size]) & -(256 ** (size - kept))
    return (bits >> 8 * max(size - width(wire), 0)).to(wire)


def _from_leading_bytes(bits: Tensor, dtype: torch.dtype) -> Tensor:
    size = width(dtype)
    return (bits.to(_INTEGER_OF_WIDTH[size]) << 8 * max(size - bits.element_size(), 0)).view(dtype)


def encode(
    slots: list[Slot], weights: list[Tensor], targets: list[Tensor], precision: int, skip: Tensor | None
) -> None:
    """Write each slot's `weights`, which are good to `precision` bytes, into its target in the outgoing shard."""
    if targets[0].is_floating_point():
        return _copy(weights, targets, skip)
    for slot, weight, target in zip(slots, weights, targets):
        kept = min(precision, slot.param.element_size(), target.element_size())
        bits = _leading_bytes(weight, slot.param.dtype, target.dtype, kept)
        target.copy_(bits if skip is None else torch.where(skip != 0, target, bits))


def deliver(bucket: StateBucket, whole: Tensor, skip: Tensor | None) -> None:
    """Copy a gathered bucket into the model."""
    sources, targets, staged = [], [], []
    for slot, fragment in bucket.members:
        param = slot.param
        offset = (fragment.bucket_range[0] - fragment.param_range[0]) * whole.element_size()
        if not slot.active or (whole is bucket.param_buffer and param.data_ptr() == whole.data_ptr() + offset):
            continue
        source, flat = cut(whole, fragment.bucket_range), slot.flat(param, whole.device)
        sources.append(source if whole.is_floating_point() else _from_leading_bytes(source, param.dtype))
        targets.append(cut(flat, fragment.param_range))
        if flat.data_ptr() != param.data_ptr():  # it has gaps, or is on the CPU
            staged.append((slot.ordered(param.detach()), flat))
    _copy(sources, targets, skip)
    for ordered, flat in staged:
        ordered.copy_(flat.view(ordered.shape))
