"""Reading and writing the true values of a bucket's state, however it is stored."""

from __future__ import annotations

import contextlib
from typing import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import bits, jobs, masters
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.tracing import PerRow
from apogee.distributed._zero import wire
from apogee.distributed._zero.layout import Layout, ParameterFragment, Slot, StateBucket, cut

KEYS = ("param", "exp_avg", "exp_avg_sq")


def local_part(slot: Slot, fragment: ParameterFragment, tensor: Tensor, device: torch.device) -> Tensor:
    """This rank's part of a fragment, from a tensor of the parameter's shape. Only that part goes to `device`."""
    part = cut(slot.flat(tensor, tensor.device), fragment.shard_param_range)
    return part if part.device == device else part.to(device)


def _pieces(bucket: StateBucket, shard: Tensor, count: int | None = None) -> list[Tensor]:
    return [cut(shard, fragment.shard_range) for _, fragment in bucket.local_members[:count]]


def _stored(bucket: StateBucket) -> list[Tensor]:
    """The master, if there is one, and the moments."""
    shards = (bucket.params_shard, bucket.exp_avg_shard, bucket.exp_avg_sq_shard)
    return [shard for shard in shards if shard is not None]


def _unscaled(bucket: StateBucket) -> list[Tensor]:
    if bucket.scales is None:
        return _stored(bucket)
    wide = [torch.zeros_like(shard, dtype=torch.float32) for shard in _stored(bucket)]
    count = bucket.scales.shape[1]
    if count:
        lists = [[x for shard in shards for x in _pieces(bucket, shard, count)] for shards in (_stored(bucket), wide)]
        Plan(lists, written=[1]).run(jobs.scale, PerRow(bucket.scales.view(-1)))
    return wide


def _store_scaled(bucket: StateBucket, wide: Sequence[Tensor]) -> None:
    lists = [[x for shard in shards for x in _pieces(bucket, shard)] for shards in (wide, _stored(bucket))]
    largest = jobs.row_totals(Plan(lists[:1]), wide[0].device, largest=True)
    # The lower limit keeps the reciprocal finite. A piece that holds inf or NaN is stored as it is.
    scales = (largest / (torch.finfo(bucket.dtype).max / 2)).clamp_(min=torch.finfo(torch.float32).tiny)
    scales = scales.nan_to_num_(nan=1.0, posinf=1.0)
    Plan(lists, written=[1]).run(jobs.scale, PerRow(scales.reciprocal()))
    bucket.scales = scales.view(3, -1)


@contextlib.contextmanager
def editing(bucket: StateBucket) -> Iterator[list[Tensor]]:
    """The master, if there is one, and the moments, to be changed in place."""
    shards = _unscaled(bucket)
    yield shards
    if bucket.scales is not None and bucket.local_members:
        _store_scaled(bucket, shards)


def weight_pieces(members: Sequence[tuple[Slot, ParameterFragment]], device: torch.device) -> list[Tensor]:
    return [local_part(slot, fragment, slot.param, device) for slot, fragment in members]


def watch_weights(bucket: StateBucket, first: int) -> None:
    """From the local member `first` on, the masters count until the model is written."""
    assert bucket.params_shard is not None
    weights = weight_pieces(bucket.local_members[first:], bucket.params_shard.device)
    bucket.fingerprints += map(masters.fingerprints_for, weights[len(bucket.fingerprints) - first :])
    masters.run(
        masters.prefer_masters, _pieces(bucket, bucket.params_shard)[first:], weights, bucket.fingerprints[first:]
    )


def absorb_weights(bucket: StateBucket, master: Tensor) -> None:
    """Let `master` have what was written to the model."""
    prints = [each if master is bucket.params_shard else each.clone() for each in bucket.fingerprints]
    rows = list(zip(_pieces(bucket, master), weight_pieces(bucket.local_members, master.device), prints))
    for dtype in dict.fromkeys(weight.dtype for _, weight, _ in rows):
        pieces, weights, alike = zip(*(row for row in rows if row[1].dtype is dtype))
        masters.run(masters.absorb, pieces, weights, alike, wire.route(bucket, dtype))


def take_masters(layout: Layout, slots: Sequence[Slot]) -> None:
    """Start the masters of newly placed parameters from the model."""
    by_bucket: dict[int, list[tuple[Slot, ParameterFragment]]] = {}
    for slot in slots:
        for fragment in slot.fragments:
            if fragment.in_local_shard and layout.buckets[fragment.bucket_id].params_shard is not None:
                by_bucket.setdefault(fragment.bucket_id, []).append((slot, fragment))
    for index, members in by_bucket.items():
        with editing(layout.buckets[index]) as (master, _, _):
            for slot, fragment in members:
                cut(master, fragment.shard_range).copy_(local_part(slot, fragment, slot.param, master.device))
        watch_weights(layout.buckets[index], len(layout.buckets[index].fingerprints))


def read(bucket: StateBucket) -> list[Tensor]:
    """A shard for each of KEYS. Leave them unchanged."""
    if bucket.params_shard is not None:
        shards = _unscaled(bucket)
        absorb_weights(bucket, shards[0])
        return shards
    remainders = bucket.param_remainders_shard
    weights = torch.zeros_like(bucket.exp_avg_shard, dtype=bucket.dtype if remainders is None else torch.bfloat16)
    for slot, fragment in bucket.local_members:
        cut(weights, fragment.shard_range).copy_(local_part(slot, fragment, slot.param, weights.device))
    return [weights if remainders is None else bits.join_master(weights, remainders), *_stored(bucket)]


def write(bucket: StateBucket, states: Mapping[Slot, Mapping[str, Tensor]]) -> None:
    """Take this rank's part of each of KEYS, for the members that `states` has."""
    if bucket.params_shard is not None and not all(slot in states for slot, _ in bucket.local_members):
        with editing(bucket) as shards:
            absorb_weights(bucket, shards[0])
    with editing(bucket) as shards:
        for slot, fragment in (member for member in bucket.local_members if member[0] in states):
            for key, shard in zip(KEYS[-len(shards) :], shards):
                cut(shard, fragment.shard_range).copy_(local_part(slot, fragment, states[slot][key], shard.device))
            if bucket.param_remainders_shard is not None:
                master = local_part(slot, fragment, states[slot]["param"], shards[0].device).float()
                cut(bucket.param_remainders_shard, fragment.shard_range).copy_(bits.low_half(master))
    if bucket.params_shard is not None:
        watch_weights(bucket, 0)
        bucket.leading_rows = set(range(len(bucket.local_members)))
