"""The step: update each bucket's shard, and gather the new weights while the next bucket is updated."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from apogee.distributed._zero import shards, wire
from apogee.distributed._zero.layout import Layout, ParameterFragment, Range, Slot, StateBucket, cut
from apogee.distributed._zero.team import Finish
from apogee.ops.plan import Plan
from apogee.portable import adam, sharded_adam
from apogee.runtime.rules import GradControl, MomentRule
from apogee.runtime.versions import mark_written


class Row(NamedTuple):
    """A stretch of a shard that one rule updates, and the first fragment in it."""

    slot: Slot
    fragment: ParameterFragment
    span: Range


def _rows(bucket: StateBucket) -> list[Row]:
    """Where a master holds the weights and any float takes them, neighbours of one group share a row."""
    merge = bucket.params_shard is not None and bucket.param_sync_dtype.is_floating_point
    rows: list[Row] = []
    open_group = None
    for slot, fragment in bucket.local_members:
        assert fragment.shard_range is not None
        if not slot.active:
            open_group = None
        elif merge and slot.group_id == open_group:
            rows[-1] = Row(rows[-1].slot, rows[-1].fragment, (rows[-1].span[0], fragment.shard_range[1]))
        else:
            rows.append(Row(slot, fragment, fragment.shard_range))
            open_group = slot.group_id
    return rows


def update_shard(bucket: StateBucket, outgoing: Tensor, rules: Sequence[MomentRule], control: GradControl) -> None:
    """Advance this rank's state of `bucket` by each group's rule, and put the new weights into `outgoing`."""
    by_group: dict[int, list[Row]] = {}
    for row in _rows(bucket):
        by_group.setdefault(row.slot.group_id, []).append(row)
    if by_group:
        with shards.editing(bucket) as state:
            for group_id, rows in by_group.items():
                _update_rows(bucket, rows, state, outgoing, rules[group_id], control)


def _update_rows(
    bucket: StateBucket, rows: list[Row], state: list[Tensor], outgoing: Tensor, rule: MomentRule, control: GradControl
) -> None:
    def column(shard: Tensor) -> list[Tensor]:
        return [cut(shard, row.span) for row in rows]

    has_master, remainders = bucket.params_shard is not None, bucket.param_remainders_shard
    if has_master:
        weights = column(state[0])
    else:
        weights = [shards.local_part(slot, fragment, slot.param, outgoing.device) for slot, fragment, _ in rows]
    if remainders is not None:
        weights = [weight.bfloat16() for weight in weights]
    lists = [column(bucket.grads_shard), weights, column(state[-2]), column(state[-1]), column(outgoing)]
    # The kernel's copy is of the unrounded result, which a 16-bit master does not hold.
    rounds_first = has_master and state[0].dtype not in (torch.float32, outgoing.dtype)
    if remainders is not None:
        Plan([*lists, column(remainders.view(torch.float16))]).run(sharded_adam.update_with_remainders, rule, control)
    elif outgoing.is_floating_point() and not rounds_first:
        Plan(lists).run(adam.update, rule, control)
    else:
        Plan(lists[:4]).run(adam.update, rule, control)
        wire.encode([row.slot for row in rows], weights, lists[4], state[0].element_size(), control.skip)


def step(layout: Layout, rules: Sequence[MomentRule], control: GradControl, pipeline_size: int) -> None:
    gathering: deque[tuple[StateBucket, Tensor, Finish]] = deque()

    def deliver_next() -> None:
        bucket, whole, wait = gathering.popleft()
        wait()
        wire.deliver(bucket, whole, control.skip)

    for bucket in layout.buckets:
        if len(gathering) == pipeline_size:
            deliver_next()
        whole = bucket.param_buffer
        if whole is None:
            whole = torch.empty(bucket.bucket_size, dtype=bucket.param_sync_dtype, device=layout.device)
            if (
                control.skip is not None
                or sum(stop - start for _, _, (start, stop) in _rows(bucket)) < bucket.shard_size
            ):
                layout.team.own_part(whole).zero_()  # nobody reads the rest, but NCCL's check for NaN would
        update_shard(bucket, layout.team.own_part(whole), rules, control)
        gathering.append((bucket, whole, layout.team.start_gather(whole)))
    while gathering:
        deliver_next()
    mark_written([slot.param for slot in layout.slots.values() if slot.active])
