"""In which order the buckets leave. The ranks learn that together, so all follow the same schedule."""

from __future__ import annotations

import abc
import collections
import contextlib
from typing import Any, Callable, Collection, Iterator, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apogee.distributed._groups import largest_over_ranks
from apogee.distributed._traffic import Traffic


class Bucket(abc.ABC):
    """Gradients that travel in one message."""

    params: Sequence[Tensor]  # whose gradients it waits for

    @abc.abstractmethod
    def advance(self) -> None:
        """Wait for the message, if one is under way, and free what only it needed."""


class Schedule:
    """With `overlaps`, each bucket leaves as soon as it is full and next in turn. `repeated` ids never fill one."""

    def __init__(self, buckets: Sequence[Bucket], overlaps: bool, repeated: Collection[int] = ()) -> None:
        self.buckets, self.overlaps = buckets, overlaps
        self.sizes = [len(bucket.params) for bucket in buckets]
        self.buckets_of: dict[int, list[int]] = {}
        for index, bucket in enumerate(buckets):
            for key in map(id, bucket.params):
                if key not in repeated:
                    self.buckets_of.setdefault(key, []).append(index)


class Lesson(NamedTuple):
    """What one backward showed on all ranks. The sets hold ids."""

    regular: list[Tensor]  # whose gradients arrived exactly once on every rank, in the order of rank 0
    repeated: set[int]  # more than once on some rank
    exposed: set[int]  # before another's collective on some rank


class Notes:
    """This rank's part of a lesson: where other collectives fell among the gradients."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._own = traffic, 0
        self._start = self._end = traffic.count()
        self._at_arrival: dict[int, int] = {}

    def arrive(self, param: Tensor) -> None:
        self._at_arrival[id(param)] = self._traffic.count() - self._own

    @contextlib.contextmanager
    def own_traffic(self) -> Iterator[None]:
        before = self._traffic.count()
        yield
        self._own += self._traffic.count() - before

    def close(self) -> None:
        self._end = self._traffic.count() - self._own

    def share(
        self, params: Sequence[Tensor], arrivals: dict[int, int], yields: bool, device: torch.device, group: Any
    ) -> Lesson:
        """A collective. `arrivals` counts each gradient, by id and in the order of arrival."""
        position = {key: index for index, key in enumerate(arrivals)} if dist.get_rank(group) == 0 else {}
        mine: list[int] = []
        for key in map(id, params):
            count, is_exposed = arrivals.get(key, 0), self._at_arrival.get(key, self._start) != self._end
            mine += (position.get(key, 0), count != 1, count > 1, is_exposed or yields)
        agreed = largest_over_ranks(mine, device, group)
        places, irregular, repeated, exposed = (agreed[column::4] for column in range(4))
        order = sorted((index for index in range(len(params)) if not irregular[index]), key=places.__getitem__)
        flagged = ({id(param) for param, flag in zip(params, flags) if flag} for flags in (repeated, exposed))
        return Lesson([params[index] for index in order], *flagged)


class Round:
    """One reduction. Whatever arrives, every rank sends the same buckets in the same order; only the timing differs."""

    def __init__(self, schedule: Schedule, in_flight: float, overlaps: bool, notes: Notes | None = None) -> None:
        self.schedule, self.overlaps, self.notes = schedule, overlaps, notes
        self.buckets = list(schedule.buckets)
        self.arrivals: dict[int, int] = {}
        self.messages = 0  # that this rank has started
        self.sent = 0
        self._missing, self._in_flight = list(schedule.sizes), in_flight
        self._travelling: collections.deque[Bucket] = collections.deque()

    def arrive(self, param: Tensor) -> bool:
        """Note a gradient. Returns whether a bucket can leave."""
        key = id(param)
        self.arrivals[key] = count = self.arrivals.get(key, 0) + 1
        if self.notes is not None:
            self.notes.arrive(param)
        indices = self.schedule.buckets_of.get(key)
        if indices is None or not self.overlaps:
            return False
        if count == 1:
            for index in indices:
                self._missing[index] -= 1
        elif indices[0] < self.sent and self.notes is None:  # a lesson tells all ranks of it
            raise RuntimeError(
                f"A parameter of shape {tuple(param.shape)} got a second gradient in one backward, after its first had "
                "been sent. Reentrant checkpointing does that to shared weights. Checkpoint with use_reentrant=False, "
                "or turn the overlap off: delay_allreduce=True, or overlap_grad_sync=False."
            )
        return self.sent < len(self.buckets) and not self._missing[self.sent]

    def send(self, start: Callable[[Any], None], only_full: bool = False) -> None:
        while self.sent < len(self.buckets) and not (only_full and self._missing[self.sent]):
            if len(self._travelling) == self._in_flight:
                self._advance_oldest()
            start(self.buckets[self.sent])
            self._travelling.append(self.buckets[self.sent])
            self.sent += 1
            self.messages += 1

    def drain(self) -> list[Any]:
        """The buckets that were sent, once all have arrived."""
        while self._travelling:
            self._advance_oldest()
        return self.buckets[: self.sent]

    def _advance_oldest(self) -> None:
        self._travelling[0].advance()
        self._travelling.popleft()
