"""New weights on their way through `param_sync_dtype` into every rank's model."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._multi_tensor import bits, jobs
from apogee._multi_tensor.masters import Route
from apogee._multi_tensor.operations import ROUNDED
from apogee._multi_tensor.plan import Plan
from apogee._runtime.tensors import width_of
from apogee.distributed._zero.layout import Slot, StateBucket, cut


def _kept_bytes(bucket: StateBucket, dtype: torch.dtype) -> int:
    """How many leading bytes of a weight an integer wire carries."""
    precision = 4 if bucket.scales is not None else width_of(bucket.dtype)
    return min(precision, width_of(dtype), width_of(bucket.param_sync_dtype))


def route(bucket: StateBucket, dtype: torch.dtype) -> Route:
    """What the wire does to a new weight of `dtype`."""
    wire = bucket.param_sync_dtype
    return (ROUNDED[wire] if wire.is_floating_point else bits.leading_bytes(dtype, _kept_bytes(bucket, dtype)),)


def encode(bucket: StateBucket, slot: Slot, weight: Tensor, target: Tensor, skip: Tensor | None) -> None:
    """Write a slot's new `weight` into an integer shard. Of equal widths, the two are views."""
    dtype = slot.param.dtype
    leading = bits.leading_bits(weight, dtype, _kept_bytes(bucket, dtype))
    leading = (leading >> 8 * max(width_of(dtype) - target.element_size(), 0)).to(target.dtype)
    target.copy_(leading if skip is None else torch.where(skip != 0, target, leading))


def _decode(leading: Tensor, dtype: torch.dtype) -> Tensor:
    size = width_of(dtype)
    return (leading.to(bits.INTEGER_OF_WIDTH[size]) << 8 * max(size - leading.element_size(), 0)).view(dtype)


def deliver(bucket: StateBucket, whole: Tensor, skip: Tensor | None) -> None:
    """Copy a gathered bucket into the model."""
    sources, targets, staged = [], [], []
    for slot, fragment in bucket.members:
        param = slot.param
        offset = (fragment.bucket_range[0] - fragment.param_range[0]) * whole.element_size()
        if not slot.active or (whole is bucket.param_buffer and param.data_ptr() == whole.data_ptr() + offset):
            continue
        source, flat = cut(whole, fragment.bucket_range), slot.flat(param, whole.device)
        sources.append(source if whole.is_floating_point() else _decode(source, param.dtype))
        targets.append(cut(flat, fragment.param_range))
        if flat.data_ptr() != param.data_ptr():  # it has gaps, or is on the CPU
            staged.append((slot.ordered(param.detach()), flat))
    Plan([sources, targets], written=[1]).run(jobs.scale, 1.0, None, jobs.cell(skip))
    for ordered, flat in staged:
        ordered.copy_(flat.view(ordered.shape))
