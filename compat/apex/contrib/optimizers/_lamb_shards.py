"""DistributedFusedLAMB's state: ZeRO's buckets in the layout of Apex's checkpoints, and their update."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs, lamb
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.table import index_tensor
from apogee._multi_tensor.update import Counting
from apogee.distributed._schedule import Round, Schedule
from apogee.distributed._zero import shards, wire
from apogee.distributed._zero.layout import Layout, Slot, StateBucket, cut, round_up
from apogee.distributed._zero.norms import norm_over_ranks
from apogee.distributed._zero.options import Dtypes, Storage
from apogee.distributed._zero.reduction import ReduceScatter, Route
from apogee.distributed._zero.update import Rule

_ALIGNMENT, _IN_FLIGHT = 64, 2
_SHARDS = ("params_shard", "exp_avg_shard", "exp_avg_sq_shard")


def apex_offsets(params: Sequence[Tensor], start: int = 0) -> list[int]:
    """Where Apex puts each of `params`, and then where they end."""
    offsets, follows = [start], True
    for param, previous in zip(params, [None, *params]):
        if previous is not None:
            follows = param.data_ptr() == previous.data_ptr() + previous.numel() * previous.element_size()
        offsets.append(round_up(offsets[-1] + param.numel(), 1 if follows else _ALIGNMENT))
    return offsets


class Geometry(NamedTuple):
    """The flat vector of all trainable parameters."""

    length: int
    buckets: int
    offsets: Sequence[int]  # of each parameter, in the groups' order


class Shards:
    """`flats` are this rank's masters and moments: its part of each bucket, end to end."""

    def __init__(self, slots: Sequence[Slot], geometry: Geometry, dtypes: Dtypes, route: Route) -> None:
        team, self.geometry, self.slots = route.sharers, geometry, slots
        self.layout = layout = Layout(team, Storage(dtypes, masters=True, remainders=False, scaled=False), 1.0)
        shard_size = geometry.length // geometry.buckets // team.size
        self.flats = [
            torch.zeros(geometry.length // team.size, dtype=dtypes.state, device=team.device) for _ in _SHARDS
        ]
        for index in range(geometry.buckets):
            bucket = layout.open_bucket(dtypes, shard_size)
            for name, flat in zip(_SHARDS, self.flats):
                setattr(bucket, name, flat.narrow(0, index * shard_size, shard_size))
        layout.slots = {id(slot.param): slot for slot in slots}
        for offset, slot in sorted(zip(geometry.offsets, slots), key=lambda pair: pair[0]):
            done = 0
            while done < slot.shape.numel():
                done = layout.attach(slot, done, *divmod(offset + done, shard_size * team.size))
        shards.take_masters(layout, slots)
        self._reductions = [ReduceScatter(bucket, route) for bucket in layout.buckets]
        self._kept: tuple[list[bool], dict[int, tuple[list[list[Tensor]], list[int]]]] = ([], {})

    def reduce(self, factor: Tensor | None = None) -> Tensor:
        """A collective: average the `.grad`s, each rank's times its `factor`, into the shards. Returns their norm."""
        device = self.layout.device

        def send(reduction: ReduceScatter) -> None:
            reduction.clear()
            for slot, fragment in reduction.state.members:
                grad = slot.param.grad
                slot.has_gradient = grad is not None
                if grad is not None:
                    flat = slot.flat(grad if grad.layout is torch.strided else grad.to_dense(), device)
                    reduction.pieces[fragment.bucket_range[0]] = cut(flat, fragment.param_range)
            if factor is not None:
                Plan([[reduction.flush()]], written=[0]).run(jobs.scale, factor)
            reduction.send()

        running = Round(Schedule(self._reductions, overlaps=False), _IN_FLIGHT, overlaps=False)
        running.send(send)
        for reduction in running.drain():
            reduction.receive()
        return norm_over_ranks(self.layout, [bucket.grads_shard for bucket in self.layout.buckets], 1.0)

    def absorb_weights(self) -> None:
        for bucket in self.layout.buckets:
            shards.read(bucket)

    def watch_weights(self) -> None:
        for bucket in self.layout.buckets:
            shards.watch_weights(bucket, 0)

    def _rows(self) -> dict[int, tuple[list[list[Tensor]], list[int]]]:
        """For each group, the lists of its local pieces, and each piece's cell in a table of slots by buckets."""
        active = [slot.active for slot in self.slots]
        if self._kept[0] != active:
            rows: dict[int, tuple[list[list[Tensor]], list[int]]] = {}
            for number, slot in enumerate(self.slots):
                for fragment in (each for each in slot.fragments if each.in_local_shard and slot.active):
                    lists, cells = rows.setdefault(slot.group_id, ([[], [], [], []], []))
                    for column, name in zip(lists, ("grads_shard", *_SHARDS)):
                        column.append(cut(getattr(self.layout.buckets[fragment.bucket_id], name), fragment.shard_range))
                    cells.append(number * self.geometry.buckets + fragment.bucket_id)
            self._kept = (active, rows)
        return self._kept[1]

    def update(self, rules: Sequence[Rule]) -> None:
        """A collective. Between LAMB's two passes, the pieces' sums of squares become those of whole tensors."""
        device, team, count = self.layout.device, self.layout.team, self.geometry.buckets
        table = torch.zeros(2, len(self.slots) * count, dtype=torch.float32, device=device)
        passes: list[Any] = [
            (*lamb.prepare(Plan(lists), (), *rules[group], Counting()), cells)
            for group, (lists, cells) in self._rows().items()
        ]
        for measure, _, cells in passes:
            measure()
            table.index_copy_(1, index_tensor(cells, device), measure.totals)
        squares = team.gather(table.view(-1, count).sum(1)).view(team.size, 2, -1).sum(0)
        for measure, move, cells in passes:
            measure.totals.copy_(squares.index_select(1, index_tensor([cell // count for cell in cells], device)))
            move()

    def distribute(self, skip: Tensor, flat: Tensor | None, gathers: bool) -> None:
        """Send the masters into the model, or into `flat` if there is one."""
        for index, bucket in enumerate(self.layout.buckets):
            bucket.param_buffer = (
                None if flat is None else flat.narrow(0, index * bucket.bucket_size, bucket.bucket_size)
            )
        if gathers:
            distribution = wire.Distribution(self.layout, _IN_FLIGHT)
            distribution.run(functools.partial(_encode, skip), skip, _deliver)
        else:
            for bucket in self.layout.buckets:
                _encode(skip, bucket, self.layout.team.own_part(bucket.param_buffer))  # type: ignore[arg-type]


def _encode(skip: Tensor, bucket: StateBucket, outgoing: Tensor) -> None:
    master: Any = bucket.params_shard
    if outgoing.is_floating_point():
        Plan([[master], [outgoing]], written=[1]).run(
            jobs.scale, 1.0, None, None if bucket.param_buffer is None else jobs.cell(skip)
        )
    else:  # e5m2: the high byte of float16, with ties away from zero
        high = ((master.half().view(torch.int16).int() + 0x80) >> 8).to(torch.uint8)
        outgoing.copy_(torch.where(skip != 0, outgoing, high))


def _deliver(bucket: StateBucket, whole: Tensor, skip: Tensor | None) -> None:
    if bucket.param_buffer is None:
        wire.deliver(bucket, whole if whole.is_floating_point() else wire.decode(whole, torch.float16), skip)
