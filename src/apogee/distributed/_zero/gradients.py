"""The scheduler of a DistributedFusedAdam: it takes gradients out of `.grad`, and follows what the program does there.

Ranks never ask each other whether a round is due, since the host would wait for the answer. They follow the same
rules: a round for each overlapped backward, and one in `sync` if anything may be left.
"""

from __future__ import annotations

import weakref
from typing import Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._runtime import gradient_owners, unreduced
from apogee._runtime.streams import is_capturing
from apogee._runtime.tensors import Scalar
from apogee.distributed._backward import Backward
from apogee.distributed._schedule import Bucket, Lesson, Schedule
from apogee.distributed._scheduler import Scheduler
from apogee.distributed._watch import weakly
from apogee.distributed._zero import buffers, shards
from apogee.distributed._zero.layout import Layout, Slot, cut
from apogee.distributed._zero.norms import norm_over_ranks, reduced_pieces
from apogee.distributed._zero.options import Dtypes
from apogee.distributed._zero.placeholder import Edits, Placeholder
from apogee.distributed._zero.reduction import ReduceScatter, Route


def refuse_first_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError("DistributedFusedAdam must take one step before it is captured in a CUDA graph.")


def _remove_placeholders(slots: dict[int, Slot]) -> None:
    for slot in slots.values():
        if type(slot.param.grad) is Placeholder and slot.has_gradient:
            slot.param.grad, slot.has_gradient = None, False


class Gradients(Scheduler, gradient_owners.Owner, unreduced.KeptGradients):
    """The gradients since they were last cleared. All of them are yet to be multiplied by `scale`."""

    most_lessons = 4

    def __init__(self, layout: Layout, route: Route, group: object, contiguous: bool, capturable: bool) -> None:
        super().__init__()
        self.group, self.device = group, layout.device
        self._layout, self._route, self._contiguous, self._capturable = layout, route, contiguous, capturable
        self.overlap = self.greedy = True
        self.scale = torch.ones((), dtype=torch.float32, device=self.device)
        self.were_used = False  # by a step
        self._buckets: list[ReduceScatter] = []
        self._spares: dict[Slot, Placeholder] = {}
        self._edits: dict[Slot, Edits] = {}  # of the placeholder that was shown last
        self._forms: list[object] = []
        self._buffer_versions: list[int] = []
        self._known_norm: tuple[Tensor, Tensor] | None = None  # and the scale that it was measured with
        self._due, self._is_scaled, self._is_replaced = True, False, False
        self._scale_awaits_round = False  # it is also for what the other ranks have yet to send
        self._block_reduces = False  # amp's block is one whose backward has a round
        self._leave = weakref.finalize(self, _remove_placeholders, layout.slots)
        self._leave.atexit = False

    # Parameters

    def listen(self) -> None:
        """Follow all slots. Frozen ones too, as they may thaw at any time."""
        params = [slot.param for slot in self._layout.slots.values()]
        gradient_owners.claim(self, params)
        frozen = [param.requires_grad_(True) for param in params if not param.requires_grad]
        self.watch.follow(params)
        for param in frozen:
            param.requires_grad_(False)

    def release(self) -> None:
        self._is_replaced = True
        self.watch.follow([])
        self._leave()
        gradient_owners.disown(self)

    def place(self, slots: Sequence[Slot], dtypes: Dtypes, apart: bool = False) -> None:
        """Give parameters their room in the buckets and start their masters, or fail and change nothing."""
        layout = self._layout
        if slots:
            refuse_first_capture(self.device)
            with torch.no_grad(), layout.all_or_nothing():
                layout.place(slots, dtypes, apart)
                shards.take_masters(layout, slots)
        self._buckets += [ReduceScatter(state, self._route) for state in layout.buckets[len(self._buckets) :]]
        if self._contiguous and not layout.unplaced and layout.buckets and layout.buckets[-1].grad_buffer is None:
            buffers.build_grad_buffers(layout)
            self._buffer_versions = self._versions()
        if slots and not layout.unplaced:
            layout.warn_of_waste()

    def place_rest(self) -> None:
        """In group order. The order in which gradients arrive could differ between ranks."""
        self.place(list(self._layout.unplaced.values()), self._layout.storage.dtypes)

    # Rounds

    def reduces(self) -> bool:
        return self.overlap and self.greedy

    def on_backward(self) -> None:
        self._apply_scale()
        if self.greedy:
            self.place_rest()
        if not self.reduces():
            self.expect_local()

    def expect_local(self) -> None:
        self._due, self._block_reduces = True, False
        unreduced.left_local(slot.param for slot in self._layout.slots.values())

    def on_gradient(self, param: Tensor, backward: Backward, is_reduced: bool) -> None:
        slot = self._layout.slots[id(param)]
        if slot.has_gradient:
            self._follow_edits(slot, replaces=True)
        if self.greedy and not is_reduced:
            with torch.no_grad(), backward.in_turn():
                self._take(slot)
                for fragment in slot.fragments:
                    self._buckets[fragment.bucket_id].flush()
        elif not is_reduced and self._is_in_buffer(slot, param.grad):
            self._note_filled(slot)

    def trainable(self) -> Sequence[Tensor]:
        self.place_rest()
        if not self._scale_awaits_round:
            self._apply_scale()
        slots = self._layout.slots.values()
        forms: list[object] = [slot.param.requires_grad and slot.param.dtype for slot in slots]
        if forms != self._forms:
            self.listen()
            self.forget()
            for bucket in self._buckets:
                bucket.params = [slot.param for slot, _ in bucket.state.members if slot.param.requires_grad]
            self._forms = forms
        return [slot.param for slot in slots if slot.param.requires_grad]

    def arrange(self, lesson: Lesson | None) -> Sequence[Bucket]:
        """In the order in which they fill. Unless a lesson says otherwise, that is from the last to the first."""
        place = {} if lesson is None else {id(param): index for index, param in enumerate(lesson.regular)}

        def full_after(bucket: Bucket) -> int:
            return max((place.get(id(param), len(place)) for param in bucket.params), default=len(place))

        return sorted(self._buckets, key=full_after, reverse=True)[::-1]

    def send(self, bucket: ReduceScatter) -> None:
        for slot, _ in bucket.state.members:
            self._take(slot)
            if not slot.has_gradient and slot.param.requires_grad:  # another rank may have one
                slot.param.grad, slot.has_gradient = self._placeholder(slot, None), True
        self._known_norm = None
        bucket.send()

    def late_buckets(self, finished: Schedule, learned: Schedule | None) -> Sequence[Bucket]:
        return ()

    def receive(self, buckets: Sequence[ReduceScatter], is_complete: bool) -> None:
        for bucket in buckets:
            bucket.receive()
            bucket.counted = {slot for slot, _ in bucket.state.members if slot.active}
        if not is_complete:
            self._due = True
            return
        for slot in self._layout.slots.values():
            if not slot.fragments:
                self._take(slot)
        self._due = any(bucket.pieces for bucket in buckets)
        self.were_used = self._scale_awaits_round = False
        self._buffer_versions = self._versions()

    def sync(self, reports: bool = True) -> None:
        """Reduce all that is not reduced yet."""
        if self._is_replaced:
            raise RuntimeError(
                "A newer DistributedFusedAdam has taken over parameters of this one, and their gradients."
            )
        if self._is_scaled or not self._due:  # else each bucket takes its own, and the first leaves sooner
            self._take_all()
        if self._due or self._buffer_versions != self._versions():
            self.reduce_now(reports)

    def _versions(self) -> list[int]:
        """These reveal a write through `grad_buffer_view`."""
        return [bucket.grad_buffer._version for bucket in self._layout.buckets if bucket.grad_buffer is not None]

    # `.grad`

    def clear(self, set_to_none: bool) -> None:
        self.recover()
        if self._contiguous:
            self.place_rest()
        self._due, self._is_scaled, self._known_norm = True, False, None
        self.scale.fill_(1)
        self._edits.clear()
        for bucket in self._buckets:
            bucket.clear()
            if self._capturable:  # a graph could not know whether its round is the first, so each one adds
                bucket.state.grads_shard.zero_()
                bucket.counted = {slot for slot, _ in bucket.state.members}
            if bucket.state.grad_buffer is not None:
                bucket.state.grad_buffer.zero_()
        self._buffer_versions = self._versions()
        for slot in self._layout.slots.values():
            param, grad, slot.has_gradient = slot.param, slot.param.grad, False
            if type(grad) is Placeholder:
                self._spares[slot] = grad
            if self._contiguous and not set_to_none and param.requires_grad:
                view = buffers.grad_view(self._layout, slot)
                if (view.dtype, view.device) == (param.dtype, param.device):
                    param.grad = view
                    continue
            if grad is not None:
                param.grad = None if set_to_none or type(grad) is Placeholder else grad.detach().zero_()

    def _follow_edits(self, slot: Slot, replaces: bool) -> None:
        """Drop what we have of a gradient that the program has cleared, or with `replaces` has put another for."""
        grad = slot.param.grad
        if type(grad) is Placeholder:
            is_gone, grad.edits.cleared = grad.edits.cleared, False
        else:
            edits = self._edits.pop(slot, None)
            is_gone = grad is None or (edits is not None and edits.cleared)
            is_gone = is_gone or (replaces and not self._is_in_buffer(slot, grad))
        if is_gone:
            self._due, self._scale_awaits_round, slot.has_gradient = True, False, type(grad) is Placeholder
            for fragment in slot.fragments:
                self._buckets[fragment.bucket_id].drop(slot, fragment)

    def _take_all(self) -> None:
        self.recover()
        self.place_rest()
        for slot in self._layout.slots.values():
            self._take(slot)
        self.were_used = False

    def _take(self, slot: Slot) -> None:
        """Move this rank's new gradient to the buckets. One that was assigned adds to those that no step has used."""
        shown = slot.param.grad
        is_placeholder = type(shown) is Placeholder
        if slot.has_gradient and (not is_placeholder or shown.edits.cleared):  # type: ignore[union-attr]
            self._follow_edits(slot, self.were_used)
        grad = shown.edits.added if is_placeholder else shown  # type: ignore[union-attr]
        if grad is None:
            return
        if self._is_scaled:
            self._apply_scale()
        if self._contiguous and self._is_in_buffer(slot, grad):
            slot.param.grad = self._placeholder(slot, shown)
            self._note_filled(slot)
            return
        flat = slot.flat(grad if grad.layout is torch.strided else grad.to_dense(), self.device)
        for fragment in slot.fragments:
            if fragment.bucket_range[0] in self._buckets[fragment.bucket_id].pieces:
                self._buckets[fragment.bucket_id].flush()
        slot.param.grad, slot.has_gradient, self._due = self._placeholder(slot, shown), True, True
        for fragment in slot.fragments:
            bucket = self._buckets[fragment.bucket_id]
            bucket.pieces[fragment.bucket_range[0]] = cut(flat, fragment.param_range)
            bucket.filled.add(slot)

    def _note_filled(self, slot: Slot) -> None:
        slot.has_gradient = self._due = True
        for fragment in slot.fragments:
            self._buckets[fragment.bucket_id].filled.add(slot)

    def _is_in_buffer(self, slot: Slot, grad: Tensor | None) -> bool:
        return self._contiguous and buffers.is_grad_view(self._layout, slot, grad)

    def _placeholder(self, slot: Slot, shown: Tensor | None) -> Placeholder:
        param, known = slot.param, shown if type(shown) is Placeholder else self._spares.pop(slot, None)
        dtype = getattr(param, "grad_dtype", None) or param.dtype
        if known is None or known.dtype is not dtype or known.device != param.device:
            known = Placeholder(param, dtype, param.device, Edits(weakref.ref(slot), weakly(self._apply_scale)))
        known.edits.cleared, known.edits.added = False, None
        self._edits[slot] = known.edits
        return known

    # Scales and norms

    @torch.no_grad()
    def multiply(self, factor: Scalar) -> None:
        self._take_all()
        for bucket in self._buckets:
            if bucket.pieces:
                bucket.flush()
        self.scale *= factor.to(self.device).reshape(()) if isinstance(factor, Tensor) else factor
        self._is_scaled, self._scale_awaits_round = True, self._due

    def multiply_for_backward(self, factor: float) -> None:
        self.multiply(factor)
        self._apply_scale()
        self._due = self._block_reduces = True
        if not self.reduces():
            self.expect_local()

    @torch.no_grad()
    def multiply_after_backward(self, factor: float) -> None:
        if self._block_reduces:
            self.sync()  # if this rank had no backward, its part in the others'
        self.multiply(factor)

    def _apply_scale(self) -> None:
        """Before more gradients come, which the scale is not for."""
        if not self._is_scaled:
            return
        with self._lock, torch.no_grad():
            for slot in self._layout.slots.values():
                if slot.has_gradient:
                    self._follow_edits(slot, self.were_used)
            held = [bucket.state.grads_shard for bucket in self._buckets if bucket.counted]
            held += [bucket.whole for bucket in self._buckets if bucket.filled and bucket.whole is not None]
            if held:
                Plan([held], written=[0]).run(jobs.scale, self.scale)
            self.scale.fill_(1)
            self._is_scaled, self._known_norm = False, None

    def norm_of_all(self, force: bool = False) -> Tensor:
        """It is measured once for each reduction, unless a graph's replay could change the gradients unseen."""
        self.sync()
        if force or self._capturable or self._known_norm is None:
            pieces = [bucket.grads_shard for bucket in self._layout.buckets]
            self._known_norm = (norm_over_ranks(self._layout, pieces, self.scale), self.scale.clone())
        norm, old_scale = self._known_norm
        return torch.where(self.scale == old_scale, norm, norm * (self.scale / old_scale).abs())

    @torch.no_grad()
    def norm(self) -> float:
        self.sync(reports=False)  # amp is asking, and would count an overflow twice
        return float(self.norm_of_all())

    def _covers_all(self, params: Sequence[Tensor]) -> bool:
        given = set(map(id, params))
        return all(key in given or not slot.active for key, slot in self._layout.slots.items())

    def _pieces_of(self, params: Sequence[Tensor]) -> list[Tensor]:
        return reduced_pieces(self._layout, map(self._layout.slots.__getitem__, dict.fromkeys(map(id, params))))

    @torch.no_grad()
    def norm_of(self, params: Sequence[Tensor], order: float) -> Tensor:
        self.sync()
        if order == 2 and self._covers_all(params):
            return self.norm_of_all()
        return norm_over_ranks(self._layout, self._pieces_of(params), self.scale, order)

    @torch.no_grad()
    def multiply_some(self, params: Sequence[Tensor], factor: Tensor) -> None:
        self.sync()
        if self._covers_all(params):
            self.multiply(factor)
            return
        self._known_norm, pieces = None, self._pieces_of(params)
        if pieces:
            Plan([pieces], written=[0]).run(jobs.scale, factor)
