"""New weights on their way through `param_sync_dtype` into every rank's model."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Callable

import torch
from torch import Tensor

from apogee._multi_tensor import bits, jobs
from apogee._multi_tensor.masters import Route
from apogee._multi_tensor.operations import ROUNDED
from apogee._multi_tensor.plan import Plan
from apogee._runtime.tensors import width_of
from apogee._runtime.versions import mark_written
from apogee.distributed._zero.layout import Layout, ParameterFragment, Slot, StateBucket, cut
from apogee.distributed._zero.team import Finish
from apogee.distributed._zero.weights import Weights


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


def decode(leading: Tensor, dtype: torch.dtype) -> Tensor:
    size = width_of(dtype)
    return (leading.to(bits.INTEGER_OF_WIDTH[size]) << 8 * max(size - leading.element_size(), 0)).view(dtype)


def _lies_in_buffer(bucket: StateBucket, slot: Slot, fragment: ParameterFragment) -> bool:
    whole = bucket.param_buffer
    offset = fragment.bucket_range[0] - fragment.param_range[0]
    return whole is not None and slot.param.data_ptr() == whole.data_ptr() + offset * whole.element_size()


def deliver(bucket: StateBucket, whole: Tensor, skip: Tensor | None) -> None:
    """Copy a gathered bucket into the model."""
    wanted = [slot.active for slot, _ in bucket.members]
    if whole is bucket.param_buffer:
        wanted = [is_active and not _lies_in_buffer(bucket, *each) for is_active, each in zip(wanted, bucket.members)]
    if not any(wanted):
        return
    if bucket.kept_delivery is None or bucket.kept_delivery[0] != wanted:
        slots, fragments = zip(*itertools.compress(bucket.members, wanted))
        bucket.kept_delivery = (wanted, Weights(slots, [fragment.param_range for fragment in fragments]))
    weights, place = bucket.kept_delivery[1], (whole is bucket.param_buffer, whole.dtype)
    plan, vectors = weights.recall(place, whole), []
    if plan is None:
        views, vectors = bucket.split(whole), weights.vectors(whole.device)
        sources = [views[fragment.bucket_range[0]] for _, fragment in itertools.compress(bucket.members, wanted)]
        if not whole.is_floating_point():
            sources = [decode(source, vector.dtype) for source, vector in zip(sources, vectors)]
        plan = Plan([sources, weights.pieces(vectors)], written=[1])
        if whole.is_floating_point():
            weights.keep(plan, vectors, place, whole, column=0)
    plan.run(jobs.scale, 1.0, None, jobs.cell(skip))
    weights.write_back(vectors)


class Distribution:
    """Gathers new weights bucket by bucket, while the next are computed. It allocates before anything is written."""

    def __init__(self, layout: Layout, pipeline_size: int) -> None:
        self._layout, self._pipeline_size = layout, pipeline_size
        sizes: dict[torch.dtype, list[int]] = {}
        for bucket in layout.buckets:
            if bucket.param_buffer is None:
                sizes.setdefault(bucket.param_sync_dtype, []).append(bucket.bucket_size)
        self._buffers = {
            dtype: itertools.cycle(
                [
                    torch.empty(max(alike[turn::pipeline_size]), dtype=dtype, device=layout.device)
                    for turn in range(min(pipeline_size, len(alike)))
                ]
            )
            for dtype, alike in sizes.items()
        }

    def run(
        self, fill: Callable[[StateBucket, Tensor], None], skip: Tensor | None, deliver: Callable[..., None] = deliver
    ) -> None:
        """`fill` writes this rank's part of a bucket."""
        team = self._layout.team
        gathering: deque[tuple[StateBucket, Tensor, Finish]] = deque()

        def deliver_next() -> None:
            bucket, whole, wait = gathering.popleft()
            wait()
            deliver(bucket, whole, skip)

        for bucket in self._layout.buckets:
            if len(gathering) == self._pipeline_size:
                deliver_next()
            whole = bucket.param_buffer
            if whole is None:
                whole = cut(next(self._buffers[bucket.param_sync_dtype]), (0, bucket.bucket_size))
            fill(bucket, team.own_part(whole))
            gathering.append((bucket, whole, team.start_gather(whole)))
        while gathering:
            deliver_next()
        mark_written([slot.param for slot in self._layout.slots.values() if slot.active])
