"""One bucket's gradients on their way from this rank into the shards of all."""

from __future__ import annotations

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from apogee.distributed._copies import copy_all, zero_all
from apogee.distributed._schedule import Bucket
from apogee.distributed._zero.layout import ParameterFragment, Slot, StateBucket, cut
from apogee.distributed._zero.team import Finish, Team


class Route(NamedTuple):
    """How gradients travel."""

    sharers: Team
    replicas: Optional[Team]
    average: bool


class ReduceScatter(Bucket):
    """A gradient is first in `pieces`, then in this rank's whole bucket, and at last in the shards.

    Each stage lets go of it only once the next has it, so running out of memory loses nothing.
    """

    def __init__(self, state: StateBucket, route: Route) -> None:
        self.state, self._route = state, route
        self.params = []
        self.pieces: dict[int, Tensor] = {}  # by where they start in the bucket
        self.filled: set[Slot] = set()  # with a gradient in the whole bucket
        self.counted: set[Slot] = set()  # with one in the shard. What else is there is stale
        self._unsent: Tensor | None = None
        self._part: Tensor | None = None
        self._scattering: Finish | None = None
        self._replicating: Finish | None = None

    @property
    def whole(self) -> Tensor | None:
        return self._unsent if self.state.grad_buffer is None else self.state.grad_buffer

    def clear(self) -> None:
        self.pieces, self.filled, self.counted, self._unsent = {}, set(), set(), None

    def drop(self, slot: Slot, fragment: ParameterFragment) -> None:
        self.pieces.pop(fragment.bucket_range[0], None)
        self.counted.discard(slot)
        if slot in self.filled and self.whole is not None:
            cut(self.whole, fragment.bucket_range).zero_()
        self.filled.discard(slot)

    def flush(self) -> Tensor:
        """The whole bucket, with the pieces added to it."""
        whole, pieces = self.whole, self.pieces
        if whole is None:
            whole = self.state.grads_shard.new_empty(self.state.bucket_size)
            views = self.state.split(whole)
            zero_all([view for start, view in views.items() if start not in pieces])
            for dtype in {piece.dtype for piece in pieces.values()}:  # a mixed list would cost a launch for each
                starts = [start for start, piece in pieces.items() if piece.dtype is dtype]
                copy_all([views[start] for start in starts], [pieces[start] for start in starts])
            self._unsent, self.pieces = whole, {}
        for start, piece in list(self.pieces.items()):
            whole[start : start + len(piece)].add_(piece)
            del self.pieces[start]
        return whole

    def send(self) -> None:
        whole, shard = self.flush(), self.state.grads_shard
        if self.counted:
            stale = (fragment for slot, fragment in self.state.local_members if slot not in self.counted)
            zero_all([cut(shard, fragment.shard_range) for fragment in stale])
        part = torch.empty_like(shard) if self.counted else shard
        self._scattering = self._route.sharers.start_reduce_scatter(whole, part, self._route.average)
        self._part, self._unsent, self.filled = part, None, set()

    def advance(self) -> None:
        if self._scattering is not None and self._part is not None:
            self._scattering()
            if self._route.replicas is not None:
                self._replicating = self._route.replicas.start_reduce(self._part, self._route.average)
            self._scattering = None
            if self._replicating is None:
                self.receive()

    def receive(self) -> None:
        if self._replicating is not None:
            self._replicating()
        part, self._part, self._replicating = self._part, None, None
        if part is not None and part is not self.state.grads_shard:
            self.state.grads_shard.add_(part)
        if part is not None and self.state.grad_buffer is not None:
            self.state.grad_buffer.zero_()
