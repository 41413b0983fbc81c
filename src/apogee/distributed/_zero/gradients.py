"""Moving gradients from `.grad` into buckets, and deciding when a round of reduction is due."""

from __future__ import annotations

import functools
from typing import Iterable, Sequence

import torch
from torch import Tensor

from apogee._runtime.streams import is_capturing
from apogee.distributed._zero import buffers, shards
from apogee.distributed._zero.hooks import Listener
from apogee.distributed._zero.layout import Layout, Slot, cut
from apogee.distributed._zero.options import Dtypes
from apogee.distributed._zero.reduction import Round, Route


def refuse_first_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError("DistributedFusedAdam must take one step before it is captured in a CUDA graph.")


def _whole_bucket(layout: Layout, unsent: dict[int, Tensor], index: int, take: bool = False) -> Tensor:
    bucket = layout.buckets[index]
    if bucket.grad_buffer is not None:
        return bucket.grad_buffer
    if index not in unsent:
        unsent[index] = bucket.grads_shard.new_zeros(bucket.bucket_size)
    return unsent.pop(index) if take else unsent[index]


class Gradients(Listener):
    """The gradients since `clear`: local ones in whole buckets, reduced ones in the buckets' shards.

    Ranks never ask each other whether a round is due, since the host would wait for the answer. They follow the same
    rules: a round for each overlapped backward pass, and one in `sync` if anything may be left.
    """

    def __init__(self, layout: Layout, route: Route, contiguous: bool, capturable: bool) -> None:
        super().__init__(layout.device)
        self._layout, self._route, self._contiguous, self._capturable = layout, route, contiguous, capturable
        self.overlap = self.greedy = True
        self.revision = 0  # changes with the shards
        self._unsent: dict[int, Tensor] = {}
        self._round: Round | None = None
        self._order: list[int] = []
        self._due, self._shards_count = True, capturable
        self._buffer_versions: list[int] = []

    def place(self, slots: Sequence[Slot], dtypes: Dtypes, apart: bool = False) -> None:
        """Give parameters their room in the buckets, and start their masters."""
        if not slots:
            return
        refuse_first_capture(self._layout.device)
        with torch.no_grad():
            self._layout.place(slots, dtypes, apart)
            shards.take_masters(self._layout, slots)
        if not self._layout.unplaced:
            if self._contiguous:
                buffers.build_grad_buffers(self._layout)
            self._layout.warn_of_waste()

    def place_rest(self) -> None:
        """In group order. The order in which gradients arrive could differ between ranks."""
        if self._layout.unplaced:
            self.place(list(self._layout.unplaced.values()), self._layout.storage.dtypes)

    def expect_more(self) -> None:
        self._due = True

    def on_gradient(self, slot: Slot) -> None:
        if not self.greedy:
            self._due = True
            return
        self.place_rest()
        if not self.overlap:
            self._collect([slot])
            return
        self._round = self._round or self._new_round()
        if slot in self._round.awaited:  # else it came twice, and its bucket may be gone: it stays for the next round
            self._collect([slot])
            self._round.arrived(slot)

    def on_backward_end(self) -> None:
        if self.greedy:
            self._finish_round()
            self._collect(self._layout.slots.values())

    def sync(self) -> None:
        """Reduce all that is not reduced yet."""
        if self.replaced:
            raise RuntimeError(
                "A newer DistributedFusedAdam has taken over parameters of this one, and their gradients."
            )
        self.place_rest()
        self.in_backward = False  # in case a backward pass raised
        self._finish_round()
        self._collect(self._layout.slots.values())
        if self._due or self._buffer_versions != self._versions():
            self._round = self._new_round()
            self._finish_round()

    def clear(self, set_to_none: bool) -> None:
        if self._round is not None:
            self._round.abandon()
        self._round, self.in_backward, self._due = None, False, True
        self._unsent.clear()
        self.revision += 1
        # The next round overwrites the shards. A graph could not know whether its round is the first.
        self._shards_count = self._capturable
        if self._capturable:
            for bucket in self._layout.buckets:
                bucket.grads_shard.zero_()
        if self._contiguous:
            self.place_rest()
            self._zero_buffers()
        for slot in self._layout.slots.values():
            slot.has_gradient = False
            self._reset_grad(slot, set_to_none)

    def _reset_grad(self, slot: Slot, set_to_none: bool) -> None:
        param = slot.param
        if self._contiguous and not set_to_none and param.requires_grad:
            view = buffers.grad_view(self._layout, slot)
            if (view.dtype, view.device) == (param.dtype, param.device):
                param.grad = view
                return
        if param.grad is not None:
            param.grad = None if set_to_none else param.grad.detach().zero_()

    def _collect(self, slots: Iterable[Slot]) -> None:
        layout = self._layout
        for slot in slots:
            grad = slot.param.grad
            if grad is None:
                continue
            grad = grad if grad.layout is torch.strided else grad.to_dense()
            if not (self._contiguous and grad.data_ptr() == buffers.grad_view(layout, slot).data_ptr()):
                flat = slot.flat(grad, layout.device)
                for fragment in slot.fragments:
                    whole = _whole_bucket(layout, self._unsent, fragment.bucket_id)
                    cut(whole, fragment.bucket_range).add_(cut(flat, fragment.param_range))
            slot.param.grad, slot.has_gradient, self._due = None, True, True

    def _new_round(self) -> Round:
        count = len(self._layout.buckets)
        if len(self._order) != count:
            refuse_first_capture(self._layout.device)
        order = self._order if len(self._order) == count else range(count)[::-1]
        take = functools.partial(_whole_bucket, self._layout, self._unsent, take=True)
        return Round(self._layout, self._route, order, take, self._shards_count)

    def _finish_round(self) -> None:
        current = self._round
        if current is None:
            return
        for slot in current.awaited:
            slot.has_gradient = True  # another rank may have one
        self._collect(current.awaited)
        current.finish()
        self._round, self._due, self._shards_count = None, False, True
        self.revision += 1
        self._zero_buffers()
        if len(self._order) != len(current.ready_after):  # from now on, send the buckets in the order they filled
            ready_after = self._route.everyone.largest(current.ready_after)
            self._order = sorted(range(len(ready_after)), key=lambda index: (ready_after[index], -index))

    def _zero_buffers(self) -> None:
        for bucket in self._layout.buckets:
            if bucket.grad_buffer is not None:
                bucket.grad_buffer.zero_()
        self._buffer_versions = self._versions()

    def _versions(self) -> list[int]:
        """These reveal a write through `grad_buffer_view`."""
        return [bucket.grad_buffer._version for bucket in self._layout.buckets if bucket.grad_buffer is not None]
