"""When each rank runs each step.

Time is cut into slots. In a slot a rank runs at most one step, then sends the result, and receives what its neighbours
made in that slot. Both ends of a message thus post it in the same slot, so the ranks cannot deadlock, even where a send
blocks until it is received, as in NCCL. Slots only order the work: a rank passes an empty one without waiting.
"""

from __future__ import annotations

from typing import NamedTuple


class Step(NamedTuple):
    backward: bool
    number: int  # among this rank's steps in that direction
    chunk: int
    microbatch: int


class Timetable(NamedTuple):
    """Chunk c of rank p is stage c * ranks + p. Each rank runs a forward, and later a backward, every second slot."""

    ranks: int
    chunks: int
    microbatches: int
    forward_only: bool
    lag: int  # slots from a step to the same step on the next rank
    last_warmup: int  # forwards of the last rank before it runs forward and backward in turn

    @classmethod
    def plain(cls, ranks: int, microbatches: int, forward_only: bool) -> Timetable:
        return cls(ranks, 1, microbatches, forward_only, 1, 0)

    @classmethod
    def interleaved(cls, ranks: int, chunks: int, microbatches: int, forward_only: bool) -> Timetable:
        warmup = microbatches * chunks if forward_only or microbatches == ranks else (chunks - 1) * ranks
        return cls(ranks, chunks, microbatches, forward_only, 2, warmup)

    @property
    def length(self) -> int:
        """The number of slots."""
        start = self.lag * (self.ranks - 1) if self.forward_only else self._first_backward(0)
        return start + 2 * self.microbatches * self.chunks - 1

    def warmup(self, rank: int) -> int:
        return min(self.last_warmup + self.lag * (self.ranks - 1 - rank), self.microbatches * self.chunks)

    def _first_backward(self, rank: int) -> int:
        return 2 * self.last_warmup + 1 + self.lag * (2 * (self.ranks - 1) - rank)

    def step(self, rank: int, slot: int) -> Step | None:
        backward = (slot - self.lag * rank) % 2 == 1
        number = (slot - (self._first_backward(rank) if backward else self.lag * rank)) // 2
        if (backward and self.forward_only) or not 0 <= number < self.microbatches * self.chunks:
            return None
        # Microbatches go through the chunks in rounds of one for each rank.
        round_, place = divmod(number, self.ranks * self.chunks)
        chunk, offset = divmod(place, self.ranks)
        return Step(backward, number, self.chunks - 1 - chunk if backward else chunk, round_ * self.ranks + offset)

    def ends_here(self, rank: int, step: Step) -> bool:
        """Whether the step has no stage to pass its result to."""
        return (rank, step.chunk) == ((0, 0) if step.backward else (self.ranks - 1, self.chunks - 1))

    def arrives(self, rank: int, slot: int, backward: bool) -> bool:
        """Whether `rank` receives a gradient, or else an activation, in this slot."""
        sender = (rank + (1 if backward else -1)) % self.ranks
        step = self.step(sender, slot)
        return step is not None and step.backward == backward and not self.ends_here(sender, step)
