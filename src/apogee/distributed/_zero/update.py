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
from apogee.distributed._zero.weights import Weights


class Rule(NamedTuple):
    """How a group is updated."""

    hyperparameters: Mapping[str, Any]
    control: Control


class _Cohort:
    """The local members of a bucket that one job updates, and where they lie in its shard."""

    def __init__(self, bucket: StateBucket, rows: list[int]) -> None:
        self.rows, self.members = rows, [bucket.local_members[row] for row in rows]
        self.group_id, dtype = self.members[0][0].group_id, self.members[0][0].param.dtype
        self.weights = Weights([slot for slot, _ in self.members], [each.shard_param_range for _, each in self.members])
        self.route = wire.route(bucket, dtype)
        # A weight that can hold its master's every bit need not be compared with it, and is updated in its place.
        self.is_own_master = bucket.scales is None and dtype is bucket.dtype is bucket.param_sync_dtype
        self.update = Update(formulas.adam)  # that goes with the kept plan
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

    def column(self, shard: Tensor) -> list[Tensor]:
        return list(map(shard.split_with_sizes(self._sizes).__getitem__, self._picks))


def _cohorts(bucket: StateBucket) -> list[_Cohort]:
    forms = [slot.active and slot.param.dtype for slot, _ in bucket.local_members]
    if bucket.kept_update is None or bucket.kept_update[0] != forms:
        alike: dict[Any, list[int]] = {}
        for row, ((slot, _), form) in enumerate(zip(bucket.local_members, forms)):
            if form:
                alike.setdefault((slot.group_id, form), []).append(row)
        bucket.kept_update = (forms, [_Cohort(bucket, rows) for rows in alike.values()])
    return bucket.kept_update[1]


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
                watches = capturable or not (cohort.is_own_master and bucket.leading_rows.isdisjoint(cohort.rows))
                _update(bucket, cohort, state, outgoing, rules[cohort.group_id], watches)
                if cohort.is_own_master:
                    bucket.leading_rows.difference_update(cohort.rows)
                else:
                    bucket.leading_rows.update(cohort.rows)


def _update(
    bucket: StateBucket, cohort: _Cohort, state: list[Tensor], outgoing: Tensor, rule: Rule, watches: bool
) -> None:
    places = (watches, bucket.param_buffer is None, *map(Tensor.data_ptr, (bucket.grads_shard, *state)))
    plan = cohort.weights.recall(places, outgoing)
    if plan is not None:
        cohort.update.prepare(plan, *rule, Counting())()
        return
    vectors, remainders = cohort.weights.vectors(outgoing.device), bucket.param_remainders_shard
    weights = cohort.weights.pieces(vectors)
    extras = {COPY: cohort.column(outgoing)} if outgoing.is_floating_point() else {}
    updated, prints = weights, []
    can_keep = COPY in extras and bucket.scales is None  # else some columns are passing copies
    if bucket.params_shard is not None and watches:
        extras[WATCHED], prints = weights, [bucket.fingerprints[row] for row in cohort.rows]
        updated = cohort.column(state[0])
    elif remainders is not None:
        extras[REMAINDER], updated = cohort.column(remainders), [weight.bfloat16() for weight in weights]
        can_keep &= weights[0].dtype is torch.bfloat16
    lists = [cohort.column(bucket.grads_shard), updated, *map(cohort.column, state[-2:]), *extras.values()]
    roles, route = ((*extras, FINGERPRINTS), cohort.route) if prints else (tuple(extras), ())
    plan, update = Plan(lists, integers=True, fingerprints=prints), Update(formulas.adam, False, True, roles, route)
    if can_keep:
        cohort.weights.keep(plan, vectors, places, outgoing, column=4)
        cohort.update = update
    update.prepare(plan, *rule, Counting())()
    for (slot, _), weight, target in () if COPY in extras else zip(cohort.members, updated, cohort.column(outgoing)):
        wire.encode(bucket, slot, weight, target, rule.control.skip)
