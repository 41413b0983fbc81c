"""One round of gradient reduction.

A round reduces every bucket once, in an order that all ranks share. A rank that lacks some gradients therefore starts
the same collectives as the others, only later.
"""

from __future__ import annotations

from collections import deque
from typing import Callable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from apogee.distributed._zero.layout import Layout, Slot
from apogee.distributed._zero.team import Finish, Team


class Route(NamedTuple):
    """How gradients travel."""

    everyone: Team
    replicas: Optional[Team]
    average: bool
    pipeline_size: int


class Round:
    """`take(index)` gives up a bucket's local gradients. With `accumulate` the results are added to the shards."""

    def __init__(
        self, layout: Layout, route: Route, order: Sequence[int], take: Callable[[int], Tensor], accumulate: bool
    ) -> None:
        self._layout, self._route, self._take, self._accumulate = layout, route, take, accumulate
        self._unsent = deque(order)
        self._scattering: deque[tuple[int, Tensor, Finish]] = deque()
        self._replicating: list[tuple[int, Tensor, Finish]] = []
        self.awaited = {slot for slot in layout.slots.values() if slot.param.requires_grad}
        self._missing = [sum(slot in self.awaited for slot, _ in bucket.members) for bucket in layout.buckets]
        # For each bucket: how many gradients had arrived when it was complete. More than all, if it never was.
        self.ready_after = [len(layout.slots) + 1 if missing else 0 for missing in self._missing]
        self._arrivals = 0

    def arrived(self, slot: Slot) -> None:
        """Note an awaited gradient, and send the buckets that are complete and next in turn."""
        self.awaited.remove(slot)
        self._arrivals += 1
        for fragment in slot.fragments:
            self._missing[fragment.bucket_id] -= 1
            if not self._missing[fragment.bucket_id]:
                self.ready_after[fragment.bucket_id] = self._arrivals
        while self._unsent and not self._missing[self._unsent[0]]:
            self._send_next()

    def finish(self) -> None:
        while self._unsent:
            self._send_next()
        while self._scattering:
            self._receive_next()
        for index, part, wait in self._replicating:
            wait()
            self._keep(index, part)

    def abandon(self) -> None:
        """Wait for what is under way, and start nothing more."""
        for _, _, wait in (*self._scattering, *self._replicating):
            wait()

    def _send_next(self) -> None:
        if len(self._scattering) == self._route.pipeline_size:
            self._receive_next()
        index = self._unsent.popleft()
        shard = self._layout.buckets[index].grads_shard
        part = torch.empty_like(shard) if self._accumulate else shard
        wait = self._layout.team.start_reduce_scatter(self._take(index), part, self._route.average)
        self._scattering.append((index, part, wait))

    def _receive_next(self) -> None:
        index, part, wait = self._scattering.popleft()
        wait()
        if self._route.replicas is None:
            self._keep(index, part)
        else:
            self._replicating.append((index, part, self._route.replicas.start_reduce(part, self._route.average)))

    def _keep(self, index: int, part: Tensor) -> None:
        if self._accumulate:
            self._layout.buckets[index].grads_shard.add_(part)
