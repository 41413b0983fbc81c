"""How far this rank has got with its collectives, found without starting one."""

from __future__ import annotations

import datetime
from typing import Any

import torch
import torch.distributed as dist

from apogee._runtime.collectives import live_groups
from apogee.distributed._groups import backend_object, transport

PATIENCE = datetime.timedelta(seconds=10)  # for the other ranks to say that they failed too


class Traffic:
    """Counts the collectives that this rank shares with another member of `group`.

    Only these can come in different orders on two of its ranks. Those of tensor parallelism, for one, cannot.
    """

    def __init__(self, group: Any, device: torch.device) -> None:
        groups = live_groups()
        self._ranks = groups[group or dist.group.WORLD]
        others = set(self._ranks) - {dist.get_rank()}
        shared = [each for each, ranks in groups.items() if not others.isdisjoint(ranks)]
        counting = [each for each in shared if transport(each, device.type) in ("gloo", "nccl")]
        self._backends = {each: backend_object(each, device) for each in counting}
        self._group = group or dist.group.WORLD

    def count(self) -> int:
        return sum(backend._get_sequence_number_for_group() for backend in self._backends.values())

    def all_stopped_at(self, place: Any) -> bool:
        """Whether each rank of the group calls this soon, with the same `place` and after as many collectives."""
        if len(self._ranks) == 1:
            return True
        own = self._backends.get(self._group)
        key = f"apogee/{hash(tuple(self._ranks))}/{place}/{own and own._get_sequence_number_for_group()}"
        store = dist.distributed_c10d._get_default_store()
        turn, position = divmod(store.add(key, 1) - 1, len(self._ranks))
        if position == len(self._ranks) - 1:
            store.set(f"{key}/{turn}", "all")
        try:
            store.wait([f"{key}/{turn}"], PATIENCE)
        except RuntimeError:  # how a store reports a timeout
            return False
        return True
