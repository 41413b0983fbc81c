"""Adam's update of one bucket's shard."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import formulas
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.update import COPY, FINGERPRINTS, REMAINDER, WATCHED, Control, Counting, Update
from apogee.distributed._zero import shards, wire
from apogee.distributed._zero.layout import StateBucket


class Rule(NamedTuple):
    """How a group is updated."""

    hyperparameters: Mapping[str, Any]
    control: Control


class _Cohort:
    """The local members of a bucket that one job updates, with the views of their state."""

    def __init__(self, bucket: StateBucket, rows: list[int]) -> None:
        self.rows, self.members = rows, [bucket.local_members[row] for row in rows]
        self.group_id, dtype = self.members[0][0].group_id, self.members[0][0].param.dtype
        self.route = wire.route(bucket, dtype)
        # A weight that can hold its master's every bit need not be compared with it, and is updated in its place.
        self.is_own_master = bucket.scales is None and dtype is bucket.dtype is bucket.param_sync_dtype
        self._sizes: list[int] = []
        self._picks: list[int] = []
        edge = 0
        for _, fragment in self.members:
            start, stop = fragment.shard_range or (edge, edge)
            self._sizes += [start - edge, stop - start] if start > edge else [stop - start]
            self._picks.append(len(self._sizes) - 1)
            edge = stop
        self._sizes.append(bucket.shard_size - edge)
        self.covered = sum(map(self._sizes.__getitem__, self._picks))
        self._kept: dict[str, tuple[int, Sequence[Tensor]]] | None = {} if bucket.scales is None else None

    def column(self, shard: Tensor) -> Sequence[Tensor]:
        return list(map(shard.split_with_sizes(self._sizes).__getitem__, self._picks))

    def kept(self, role: str, shard: Tensor) -> Sequence[Tensor]:
        if self._kept is None:  # scaled state is updated in a passing copy
            return self.column(shard)
        known = self._kept.get(role)
        if known is None or known[0] != shard.data_ptr():
            known = self._kept[role] = (shard.data_ptr(), self.column(shard))
        return known[1]


def _cohorts(bucket: StateBucket) -> list[_Cohort]:
    forms = [slot.active and slot.param.dtype for slot, _ in bucket.local_members]
    if bucket.kept_step is None or bucket.kept_step[0] != forms:
        alike: dict[Any, list[int]] = {}
        for row, ((slot, _), form) in enumerate(zip(bucket.local_members, forms)):
            if form:
                alike.setdefault((slot.group_id, form), []).append(row)
        bucket.kept_step = (forms, [_Cohort(bucket, rows) for rows in alike.values()])
    return bucket.kept_step[1]


def update_shard(bucket: StateBucket, outgoing: Tensor, rules: Sequence[Rule], capturable: bool = False) -> None:
    """Advance this rank's state of `bucket` by each group's rule, and put the new weights into `outgoing`."""
    cohorts = _cohorts(bucket)
    has_holes = sum(cohort.covered for cohort in cohorts) < bucket.shard_size
    if bucket.param_buffer is None and (has_holes or any(rule.control.skip is not None for rule in rules)):
        outgoing.zero_()  # nobody reads the rest, but NCCL's check for NaN would
    if cohorts:
        with shards.editing(bucket) as state:
            for cohort in cohorts:
                # A loaded master counts for one step, and a graph cannot know whether one will be loaded.
                watches = capturable or not (cohort.is_own_master and bucket.loaded_rows.isdisjoint(cohort.rows))
                _update(bucket, cohort, state, outgoing, rules[cohort.group_id], watches)
                bucket.loaded_rows.difference_update(cohort.rows)


def _update(
    bucket: StateBucket, cohort: _Cohort, state: list[Tensor], outgoing: Tensor, rule: Rule, watches: bool
) -> None:
    weights, remainders = shards.weight_pieces(cohort.members, outgoing.device), bucket.param_remainders_shard
    extras = {COPY: cohort.column(outgoing)} if outgoing.is_floating_point() else {}
    updated: Sequence[Tensor] = weights
    prints = []
    if bucket.params_shard is not None and watches:
        extras[WATCHED], prints = weights, [bucket.fingerprints[row] for row in cohort.rows]
        updated = cohort.kept("master", state[0])
    elif remainders is not None:
        extras[REMAINDER] = cohort.kept("remainder", remainders)
        updated = [weight if weight.dtype is torch.bfloat16 else weight.bfloat16() for weight in weights]
    moments = [cohort.kept("exp_avg", state[-2]), cohort.kept("exp_avg_sq", state[-1])]
    lists = [cohort.kept("grad", bucket.grads_shard), updated, *moments, *extras.values()]
    roles, route = ((*extras, FINGERPRINTS), cohort.route) if prints else (tuple(extras), ())
    update = Update(formulas.adam, takes_context=True, extras=roles, route=route)
    update.prepare(Plan(lists, integers=True, fingerprints=prints), *rule, Counting())()
    for (slot, _), weight, target in () if COPY in extras else zip(cohort.members, updated, cohort.column(outgoing)):
        wire.encode(bucket, slot, weight, target, rule.control.skip)
