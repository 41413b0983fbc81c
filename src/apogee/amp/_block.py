"""A scaled backward: the moves between a step's phases, and the verdict on an overflow."""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Callable, Container, Iterator, Sequence

from torch import Tensor

from apogee._runtime.versions import eager_only
from apogee.amp import _torch_ddp
from apogee.amp._scaler import Check, LossScaler
from apogee.amp._step import Overflow, Phase, Step, has_other_ranks


class Block:
    """One scaled backward, for optimizers that unscale together and share its verdict."""

    def __init__(self, steps: Sequence[Step], scaler: LossScaler, loss_id: int = 0) -> None:
        self._steps = [weakref.ref(step) for step in steps]
        self.scaler, self.loss_id, self.scale = scaler, loss_id, scaler.loss_scale()
        pinned = next((step.pinned for step in steps if step.pinned is not None), None)
        if pinned is not None:
            self.scaler, self.loss_id, self.scale = pinned.scaler, pinned.loss_id, pinned.scale
        self.was_reduced = False
        self._loss: Tensor | None = None
        self._is_counted = self._follows_unchecked = False

    def _mine(self) -> list[Step]:
        """Those that have neither stepped nor gone on to another block."""
        return [step for step in (ref() for ref in self._steps) if step is not None and step.block is self]

    @staticmethod
    def _in_turn(steps: Sequence[Step]) -> Iterator[tuple[Step, Container[int]]]:
        """Each step, with the parameters that it shares with those before it."""
        taken: frozenset[int] = frozenset()
        for step in steps:
            yield step, taken & step.ids
            taken |= step.ids

    @contextlib.contextmanager
    def backward(
        self, loss: Tensor, delay_unscale: bool = False, delay_check: bool = False, carry_all: bool = False
    ) -> Iterator[Tensor]:
        """Yield the scaled loss. An exception puts the earlier gradients back, unless they are still scaled."""
        steps = [step for step in (ref() for ref in self._steps) if step is not None]
        scaled, self._loss = loss.float() * self.scale, loss.detach()
        with contextlib.ExitStack() as undo:
            checks = self._begin(steps, carry_all or delay_unscale, undo)
            yield scaled
            self._end(steps, checks, delay_unscale, delay_check)
            undo.pop_all()

    @eager_only
    def _begin(self, steps: Sequence[Step], carry_all: bool, undo: contextlib.ExitStack) -> list[Callable[[], None]]:
        checks = []
        for step in steps:
            if step.phase is Phase.IN_BLOCK:
                raise RuntimeError("amp.scale_loss blocks for one optimizer cannot nest. End one before the next.")
            step.adopt()
            checks.append(step.masters.check_weights_were_current())
            step.link()
            step.forget_cleared_overflow()
        self._open(steps, carry_all, undo)
        return checks

    @eager_only
    def _end(
        self, steps: Sequence[Step], checks: Sequence[Callable[[], None]], delay_unscale: bool, delay_check: bool
    ) -> None:
        for require_current_weights in checks:
            require_current_weights()
        self._ask_torchs_ddp(steps)
        if delay_unscale:
            self.delay(steps)
        else:
            self.close(delay_check)

    def _open(self, steps: Sequence[Step], carry_all: bool, undo: contextlib.ExitStack) -> None:
        self._follows_unchecked = any(step.phase is Phase.UNCHECKED for step in steps)
        for step, taken in self._in_turn(steps):
            if step.block is not None and step.phase is Phase.DELAYED:
                step.gradients.multiply(self.scale / step.block.scale, taken)
                self._follows_unchecked |= step.block._follows_unchecked
                undo.callback(self._abandon, step, Phase.DELAYED, self, taken)
            else:
                step.open(self.scale, carry_all, taken)
                undo.callback(self._abandon, step, step.phase, step.block, taken)
            step.phase, step.block = Phase.IN_BLOCK, self

    def _abandon(self, step: Step, phase: Phase, block: Block | None, taken: Container[int]) -> None:
        if step.phase is Phase.IN_BLOCK:
            step.phase, step.block = phase, block
            if phase is not Phase.DELAYED:
                step.put_back(self.scale, taken)

    @staticmethod
    def _ask_torchs_ddp(steps: Sequence[Step]) -> None:
        ids = frozenset(map(id, _torch_ddp.reduced_params()))
        for step in steps if ids else ():
            step.on_reduced(ids)

    def delay(self, steps: Sequence[Step]) -> None:
        """Take all that is in the parameters' `.grad` to have this block's scale."""
        for step in steps:
            step.gradients.keep_scaled()
            step.phase, step.block = Phase.DELAYED, self
            step.pin(self, ())

    def close(self, delay_check: bool = False) -> None:
        """Unscale. With `delay_check`, leave what that finds to the client, in the scaler's buffer."""
        steps = self._mine()
        if delay_check:
            self.scaler.clear_overflow_state()
            self.scaler.checked(lambda check: self._unscale(steps, check, Phase.SETTLED))
            return
        check = Check(self.scaler.dynamic)  # its own, since threads may share the scaler
        reached = self._unscale(steps, check, Phase.UNCHECKED)
        if any(step.local for step in steps):
            return
        unseen = [s for s in steps if not s.gradients.check_sees_all and (self._follows_unchecked or s.keeps_gradients)]
        self._judge(steps, reached, check.found() or self._finds_overflow(unseen))

    def _unscale(self, steps: Sequence[Step], check: Check, phase: Phase) -> list[list[Tensor]]:
        reached = []
        for step, taken in self._in_turn(steps):
            reached.append(step.unscale(self.scale, check, taken))
            step.phase = phase
            step.pin(self, reached[-1])
        return reached

    def _finds_overflow(self, steps: Sequence[Step]) -> bool:
        """Of those not yet spoiled."""
        asked = [step for step in steps if step.overflow is None and self.scaler.dynamic]
        return not all(math.isfinite(step.gradients.largest()) for step in asked)

    def check_again(self) -> None:
        """Look at the gradients as they are now, after or in place of their reduction."""
        steps = self._mine()
        for step in steps:
            step.link()
        overflow = self._finds_overflow(steps)
        if overflow or not self._is_counted:
            self._judge(steps, [step.gradients.present() for step in steps], overflow)

    def _judge(self, steps: Sequence[Step], reached: Sequence[list[Tensor]], overflow: bool) -> None:
        if overflow:
            self.scaler.count_overflow(self._loss_is_broken)
        else:
            self.scaler.count_clean(lambda: self.scale * max([step.gradients.largest() for step in steps], default=0))
        self._is_counted = True
        for step, params in zip(steps, reached):
            is_exposed = self.scaler.dynamic and not self.was_reduced and step.may_be_mixed()
            step.phase = Phase.EXPOSED if is_exposed else Phase.SETTLED
            if overflow and params:
                first = step.overflow or Overflow(self.loss_id, self.scaler, [])
                step.pinned = None
                step.overflow = first._replace(reached=list({id(p): p for p in first.reached + params}.values()))

    def _loss_is_broken(self) -> bool:
        """Other ranks have other losses, and all must keep the same scale."""
        return self._loss is not None and not has_other_ranks() and not self._loss.isfinite().all()
