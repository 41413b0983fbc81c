"""Contiguous buffers: the buckets of one kind side by side, so that any parameter is one view."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._runtime.tensors import width_of
from apogee.distributed._zero.layout import Layout, Slot, StateBucket
from apogee.distributed._zero.options import Dtypes


def _allocate(buckets: list[StateBucket], role: str, device: torch.device) -> list[tuple[StateBucket, Tensor]]:
    found = []
    kinds: dict[Dtypes, list[StateBucket]] = {}
    for bucket in buckets:
        kinds.setdefault(bucket.dtypes(), []).append(bucket)
    for dtypes, alike in kinds.items():
        flat = torch.zeros(sum(bucket.bucket_size for bucket in alike), dtype=getattr(dtypes, role), device=device)
        start = 0
        for bucket in alike:
            bucket.able_to_fill = False  # a later parameter could spill over into another buffer
            found.append((bucket, flat[start : start + bucket.bucket_size]))
            start += bucket.bucket_size
    return found


def build_grad_buffers(layout: Layout) -> None:
    lacking = [bucket for bucket in layout.buckets if bucket.grad_buffer is None]
    for bucket, buffer in _allocate(lacking, "grad_sync", layout.device):
        bucket.grad_buffer = buffer


def grad_view(layout: Layout, slot: Slot) -> Tensor:
    if not slot.fragments:
        return torch.zeros(slot.shape, dtype=layout.storage.dtypes.grad_sync, device=layout.device)
    first = slot.fragments[0]
    buffer = layout.buckets[first.bucket_id].grad_buffer
    assert buffer is not None
    return slot.shaped(buffer, first.bucket_range[0])


def is_grad_view(layout: Layout, slot: Slot, grad: Tensor | None) -> bool:
    if grad is None or grad.layout is not torch.strided or not slot.fragments:
        return False
    first = slot.fragments[0]
    buffer = layout.buckets[first.bucket_id].grad_buffer
    return buffer is not None and grad.data_ptr() == buffer.data_ptr() + first.bucket_range[0] * buffer.element_size()


def move_params_into_buffers(layout: Layout) -> None:
    lacking = [bucket for bucket in layout.buckets if bucket.param_buffer is None]
    starts = [(bucket, slot, f) for bucket in lacking for slot, f in bucket.members if f.param_range[0] == 0]
    for bucket, slot, _ in starts:
        param, dtype = slot.param, bucket.param_sync_dtype
        fits = param.dtype is dtype if dtype.is_floating_point else width_of(dtype) == param.element_size()
        if not fits or param.device != layout.device:
            raise RuntimeError(
                f"{slot.name} is {param.dtype} on {param.device}, so it cannot be a view of a contiguous parameter "
                f"buffer, which is {dtype} (param_sync_dtype) on {layout.device}."
            )
    for bucket, buffer in _allocate(lacking, "param_sync", layout.device):
        bucket.param_buffer = buffer
    for bucket, slot, fragment in starts:
        assert bucket.param_buffer is not None
        view = slot.shaped(bucket.param_buffer, fragment.bucket_range[0]).view(slot.param.dtype)
        slot.param.data = view.copy_(slot.param.detach())
