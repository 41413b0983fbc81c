"""The one reducer: it decides when the buckets of a backward leave. A subclass says what they are and how they travel.

Every rank must start its collectives in one order, ours and everyone else's. A rank that lacks a gradient sends its
buckets later than the others, so where a backward has other collectives, all buckets wait for its end.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import threading
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._runtime import collectives, unreduced
from apogee._runtime.streams import is_capturing
from apogee.distributed._backward import Backward
from apogee.distributed._schedule import Bucket, Lesson, Notes, Round, Schedule
from apogee.distributed._traffic import Traffic
from apogee.distributed._watch import Watch

_serials = itertools.count()


class Scheduler(abc.ABC):
    """Runs a round for each backward that reaches the parameters of `watch`. The hooks do not keep it alive."""

    in_flight: float = math.inf  # buckets under way at once
    most_lessons: float = math.inf  # that teach nothing, before the overlap is given up
    group: Any
    device: torch.device

    def __init__(self) -> None:
        self.watch = Watch(self._on_gradient)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._serial, self._announced = next(_serials), collectives.announcements()
        self._backward: Backward | None = None
        self._round: Round | None = None
        self._params: Sequence[Tensor] = ()
        self._schedule: Schedule | None = None
        self._guess: Schedule | None = None
        self._rounds = self._lessons = 0
        self._quiet_at: int | None = None
        self._yields = self._is_broken = False

    # What a subclass says

    @abc.abstractmethod
    def reduces(self) -> bool:
        """Whether the running backward is to be reduced."""

    @abc.abstractmethod
    def trainable(self) -> Sequence[Tensor]:
        """Prepare a round, and call `forget` if the schedule no longer fits."""

    @abc.abstractmethod
    def arrange(self, lesson: Lesson | None) -> Sequence[Bucket]:
        """The buckets in the order that a lesson suggests, or those that can leave before there is one."""

    @abc.abstractmethod
    def send(self, bucket: Any) -> None: ...

    @abc.abstractmethod
    def late_buckets(self, finished: Schedule, learned: Schedule | None) -> Sequence[Bucket]:
        """What has to follow the buckets of the `finished` schedule."""

    @abc.abstractmethod
    def receive(self, buckets: Sequence[Any], is_complete: bool) -> None:
        """Take the results of a round, or of what a failed one had sent."""

    @abc.abstractmethod
    def on_backward(self) -> None: ...

    def on_gradient(self, param: Tensor, backward: Backward, is_reduced: bool) -> None:  # noqa: B027
        pass

    def check_agreement(self) -> None:  # noqa: B027
        """At the end of a round, before its last collectives."""

    def may_learn(self) -> bool:
        return not is_capturing(self.device)

    # What it calls

    def forget(self) -> None:
        self._schedule, self._guess, self._lessons = None, None, 0

    def expect_quiet(self) -> None:
        """Let the first backward overlap, unless a collective from now on suggests that it has some too."""
        self._quiet_at = Traffic(self.group, self.device).count()

    def reduce_now(self, reports: bool = True) -> None:
        """A round outside a backward. It matches one that the other ranks run inside theirs."""
        with self._lock:
            self.recover()
            self._round = self._start()
            self._finish(reports)

    def recover(self) -> None:
        """Clear away a backward that failed. Its buckets cannot be called back, so all ranks must have failed alike."""
        failed, self._backward = self._round, None
        if failed is None:
            return
        place = (self._rounds, failed.messages)
        if self._is_broken or (failed.messages and not Traffic(self.group, self.device).all_stopped_at(place)):
            self._is_broken = True
            raise RuntimeError(
                "A backward failed on this rank after some of its gradients had been sent, and the other ranks did not "
                "fail at the same point. They wait for the rest, so training cannot go on. Restart all ranks."
            )
        failed.messages = 0  # the ranks agree, and need not be asked again
        with torch.no_grad():
            self.receive(failed.drain(), is_complete=False)
        self._round = None

    # A backward

    def join_backward(self) -> Backward:
        """Call it inside a backward that is to have a round."""
        with self._lock:
            if self._backward is None or not self._backward.goes_on():
                self.recover()
                self.on_backward()
                self._backward = Backward(self, _finish_all)
            if self._round is None and self.reduces():
                self._round = self._start()
            return self._backward

    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            backward, running = self._backward, self._round
            try:
                if running is None or backward is None or not backward.goes_on():
                    backward, running = self.join_backward(), self._round
                if param.is_cuda:
                    backward.note_stream(param.device)
                self.on_gradient(param, backward, running is not None)
                if running is not None and running.arrive(param):
                    ours = contextlib.nullcontext() if running.notes is None else running.notes.own_traffic()
                    with torch.no_grad(), backward.in_turn(), ours:
                        running.send(self.send, only_full=True)
            except BaseException:
                self._backward = None
                raise

    def _start(self) -> Round:
        self._params = self.trainable()
        self._yields |= collectives.announcements() != self._announced
        if self._schedule is not None:
            return Round(self._schedule, self.in_flight, self._schedule.overlaps and not self._yields)
        guess = self._guess = self._guess or Schedule(self.arrange(None), overlaps=False)
        if not (self._params and self._lessons < self.most_lessons and self.may_learn()):
            return Round(guess, self.in_flight, overlaps=False)
        traffic = Traffic(self.group, self.device)
        return Round(guess, self.in_flight, traffic.count() == self._quiet_at and not self._yields, Notes(traffic))

    def _finish(self, reports: bool = True) -> None:
        running, backward, self._backward = self._round, self._backward, None
        assert running is not None
        with torch.no_grad(), contextlib.nullcontext() if backward is None else backward.in_turn():
            running.send(self.send)
            self.check_agreement()
            lesson = None
            if running.notes is not None:
                lesson = running.notes.share(self._params, running.arrivals, self._yields, self.device, self.group)
                running.messages += 1
                self._learn(lesson)
            running.buckets += self.late_buckets(running.schedule, self._schedule)
            running.messages += 1  # finding those may have taken one
            running.send(self.send)
            self.receive(running.drain(), is_complete=True)
            self._round, self._rounds = None, self._rounds + 1
            if lesson is not None and not lesson.repeated.isdisjoint(running.schedule.buckets_of):
                self.reduce_now(reports)  # for what may have come after its bucket had left
                return
        if reports:
            unreduced.reduced(self._params)

    def _learn(self, lesson: Lesson) -> None:
        self._lessons += 1
        if lesson.regular or lesson.repeated:
            buckets = self.arrange(lesson)
            first = next((bucket.params for bucket in buckets if bucket.params), ())
            self._schedule = Schedule(buckets, not lesson.exposed.issuperset(map(id, first)), lesson.repeated)


def _finish_all(schedulers: Sequence[Scheduler]) -> None:
    """Of the reducers that share a backward, only the first overlaps from now on."""
    rounds = {}
    for scheduler in schedulers:
        if scheduler._round is None:
            scheduler._backward = None
        else:
            rounds[scheduler] = scheduler._round
            if scheduler._round.notes is not None:
                scheduler._round.notes.close()
    for turn, scheduler in enumerate(sorted(rounds, key=lambda each: (not rounds[each].overlaps, each._serial))):
        with scheduler._lock:
            scheduler._yields |= turn > 0
            scheduler._finish()
