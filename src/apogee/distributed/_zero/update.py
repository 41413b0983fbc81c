"""The step: update each bucket's shard, and gather the new weights while the next bucket is updated."""

from __future__ import annotations

from collections import deque
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import formulas
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.update import COPY, FINGERPRINTS, REMAINDER, WATCHED, Control, Counting, Update
from apogee._runtime.versions import mark_written
from apogee.distributed._zero import shards, wire
from apogee.distributed._zero.layout import Layout, StateBucket
from apogee.distributed._zero.team import Finish

Rule = Mapping[str, Any]  # Adam's hyperparameters


def update_shard(bucket: StateBucket, outgoing: Tensor, rules: Sequence[Rule], control: Control) -> None:
    """Advance this rank's state of `bucket` by each group's rule, and put the new weights into `outgoing`."""
    alike: dict[tuple[int, torch.dtype], list[int]] = {}
    for row, (slot, _) in enumerate(bucket.local_members):
        if slot.active:
            alike.setdefault((slot.group_id, slot.param.dtype), []).append(row)
    if alike:
        with shards.editing(bucket) as state:
            for (group_id, _), rows in alike.items():
                _update_rows(bucket, rows, state, outgoing, rules[group_id], control)


def _update_rows(
    bucket: StateBucket, rows: list[int], state: list[Tensor], outgoing: Tensor, rule: Rule, control: Control
) -> None:
    members = [bucket.local_members[row] for row in rows]
    edges = [0, *(edge for _, fragment in members for edge in fragment.shard_range or ()), bucket.shard_size]
    sizes = [stop - start for start, stop in zip(edges, edges[1:])]  # of the gaps and the members, in turn

    def column(shard: Tensor) -> Sequence[Tensor]:
        return shard.split_with_sizes(sizes)[1::2]

    def kept(role: str, shard: Tensor) -> Sequence[Tensor]:
        known = bucket.views.get((role, rows[0]))
        if known is None or known[:2] != (shard.data_ptr(), sizes):
            known = (shard.data_ptr(), sizes, column(shard))
            if bucket.scales is None:  # else the state is a passing copy
                bucket.views[role, rows[0]] = known
        return known[2]

    weights, remainders = shards.weight_pieces(members, outgoing.device), bucket.param_remainders_shard
    extras = {COPY: column(outgoing)} if outgoing.is_floating_point() else {}
    update, prints = Update(formulas.adam, takes_context=True), []
    if bucket.params_shard is not None:
        extras[WATCHED], prints = weights, [bucket.fingerprints[row] for row in rows]
        update = update._replace(route=wire.route(bucket, weights[0].dtype))
        updated = kept("master", state[0])
    elif remainders is not None:
        extras[REMAINDER], updated = kept("remainder", remainders), [weight.bfloat16() for weight in weights]
    else:
        updated = weights
    moments = [kept("exp_avg", state[-2]), kept("exp_avg_sq", state[-1])]
    plan = Plan(
        [kept("grad", bucket.grads_shard), updated, *moments, *extras.values()], integers=True, fingerprints=prints
    )
    update._replace(extras=(*extras, *[FINGERPRINTS] * bool(prints))).prepare(plan, rule, control, Counting())()
    for (slot, _), weight, target in () if COPY in extras else zip(members, updated, column(outgoing)):
        wire.encode(bucket, slot, weight, target, control.skip)


def _covered(bucket: StateBucket) -> int:
    spans = [fragment.shard_range or (0, 0) for slot, fragment in bucket.local_members if slot.active]
    return sum(stop - start for start, stop in spans)


def step(layout: Layout, rules: Sequence[Rule], control: Control, pipeline_size: int) -> None:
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
            if control.skip is not None or _covered(bucket) < bucket.shard_size:
                layout.team.own_part(whole).zero_()  # nobody reads the rest, but NCCL's check for NaN would
        update_shard(bucket, layout.team.own_part(whole), rules, control)
        gathering.append((bucket, whole, layout.team.start_gather(whole)))
    while gathering:
        deliver_next()
    mark_written([slot.param for slot in layout.slots.values() if slot.active])
