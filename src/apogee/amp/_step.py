"""The one owner of an optimizer's step under mixed precision, from its first backward to the update or the skip."""

from __future__ import annotations

import contextlib
import enum
import math
import weakref
from typing import Any, Container, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apogee._runtime import unreduced
from apogee._runtime.shards import has_dtensor, is_dtensor
from apogee._runtime.tensors import HALVES
from apogee._runtime.versions import mark_written
from apogee.amp import _driver, _gradients, _torch_ddp
from apogee.amp._masters import Masters
from apogee.amp._scaler import Check, LossScaler
from apogee.amp._wide import GRAD, Keep
from apogee.optim._groups import has_none


class Phase(enum.Enum):
    SETTLED = "unscaled and checked, or absent"
    IN_BLOCK = "a backward is adding scaled gradients"
    DELAYED = "scaled, until a later block or the step"
    UNCHECKED = "unscaled, but left over from a skipped step, or this rank's alone until they are reduced"
    EXPOSED = "unscaled and checked, but the program may yet mix in those of other ranks"


class Overflow(NamedTuple):
    loss_id: int
    scaler: LossScaler | None  # None if a client asked for the skip
    reached: list[Tensor]  # once the gradients of these parameters are cleared, it has spoiled nothing


def has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class Step(unreduced.Listener):
    def __init__(self, optimizer: Any, with_masters: bool) -> None:
        self._optimizer = weakref.ref(optimizer)
        kept = _driver.kept_gradients(optimizer)
        self.with_masters, self.keeps_gradients = with_masters and kept is None, kept is not None
        self.masters = Masters()
        self.gradients = _gradients.Gradients(self.masters) if kept is None else _gradients.Kept(self.masters, kept)
        self.direct: list[Tensor] = []  # the parameters that the optimizer updates themselves

        self.phase = Phase.SETTLED
        self.block: Block | None = None  # the latest since the last step
        self.overflow: Overflow | None = None
        self.local: set[int] = set()  # the ids of the parameters whose gradients still wait for their reduction
        self.pinned: Block | None = None  # FSDP2 may be holding gradients back that have this block's scale
        self.is_resumed = False

        self._members: list[Any] | None = None
        self._ids: frozenset[int] = frozenset()
        self._frozen: list[Tensor] = []
        self._is_sharded = self._unscales_itself = False
        self._serves: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        unreduced.listeners.add(self)
        _torch_ddp.watch()

    # The parameters

    @property
    def is_set_up(self) -> bool:
        return self._members is not None

    def adopt(self) -> None:
        """Follow the optimizer's groups, giving masters to the 16-bit parameters that are new or no longer frozen."""
        optimizer: Any = self._optimizer()
        if self._describe(optimizer) == self._members and not any(param.requires_grad for param in self._frozen):
            return
        if self.with_masters:
            self._place_masters(optimizer)
        params = list({id(param): param for group in optimizer.param_groups for param in group["params"]}.values())
        self.masters.keep_only(params)
        self.direct = [param for param in params if id(param) not in self.masters.weight_of]
        self._frozen = [param for param in self.direct if self.with_masters and param.dtype in HALVES]
        self._unscales_itself, self._is_sharded = _driver.unscales_itself(optimizer), has_dtensor(params)
        narrow = self.masters.weights if self._unscales_itself else []
        self.gradients.arrange(self.direct + narrow, is_linked=not self._unscales_itself)
        self._ids, self._members = frozenset(map(id, self.gradients.params)), self._describe(optimizer)
        self._serves.clear()

    @staticmethod
    def _describe(optimizer: Any) -> list[Any]:
        return [_driver.unscales_itself(optimizer), *(list(map(id, g["params"])) for g in optimizer.param_groups)]

    def _place_masters(self, optimizer: Any) -> None:
        if not self.is_set_up and has_other_ranks() and not self.is_resumed:
            self.masters.drop_extra_bits()  # a broadcast of the weights has not made these alike on all ranks
        params = [param for group in optimizer.param_groups for param in group["params"]]
        known = self.masters.master_of
        wanting = [param for param in params if param.requires_grad and (param.dtype in HALVES or id(param) in known)]
        self.masters.add(wanting)
        self.masters.follow()
        _driver.swap_params(optimizer, {id(param): self.masters.master_of[id(param)] for param in wanting})
        _driver.offer_masters(optimizer, self.masters)

    def release(self) -> None:
        """Give the optimizer the model's parameters back."""
        optimizer = self._optimizer()
        _driver.swap_params(optimizer, self.masters.weight_of)
        _driver.offer_masters(optimizer, None)
        self.masters.keep_only([])
        unreduced.listeners.discard(self)

    # The two views

    @property
    def is_scaled(self) -> bool:
        return self.phase in (Phase.IN_BLOCK, Phase.DELAYED)

    def link(self, keep: Keep | None = None) -> None:
        if not self.is_scaled:
            self.gradients.update_link(keep)

    def before_forward(self, model: nn.Module) -> None:
        serves = self._serves.get(model)
        if serves is None:
            params = list(model.parameters())
            serves = not self.masters.master_of.keys().isdisjoint(map(id, params))
            if all(isinstance(param, nn.Parameter) for param in params):  # torch.func swaps them for a while
                self._serves[model] = serves
        if serves:
            self.masters.reconcile()
            if torch.is_grad_enabled():
                self.link(Keep.NARROW)

    def before_masters_are_used(self) -> None:
        if self.is_set_up and self.masters.masters:
            self.link(Keep.SPENT)
            if self.masters.masters[-1].grad is None or self.masters.were_weights_written():
                self.masters.reconcile()  # else a step is near, which does this in passing

    def zero_grad(self, set_to_none: bool | None) -> None:
        """By default, zero the gradients in place as Apex does, but drop the wide ones."""
        self.adopt()
        _gradients.clear(self.gradients.plain, bool(set_to_none))
        if self.gradients.is_linked and set_to_none is False:
            self.link()
            _gradients.clear(self.masters.weights, set_to_none=False)
        elif self.gradients.is_linked:
            _gradients.clear(self.masters.weights, set_to_none=True)
            self.gradients.link.part()
        self.forget_gradients()

    def forget_gradients(self) -> None:
        self.gradients.keep_scaled()
        self.overflow = None
        if self.phase is not Phase.IN_BLOCK:
            self.phase, self.block = Phase.SETTLED, None
        if self._unscales_itself:
            _driver.set_gradient_scale(self._optimizer(), None)

    # What reducers report

    def on_left_local(self, ids: frozenset[int]) -> None:
        self.local |= ids & self._ids if self.is_set_up else ids

    def on_reduced(self, ids: frozenset[int]) -> None:
        self.local = self.local & self._ids - ids
        if self.block is None or self._ids.isdisjoint(ids):
            return
        self.block.was_reduced = True
        if not self.is_scaled and not self.local:
            self.block.check_again()

    def holders(self, ids: frozenset[int]) -> Mapping[int, Tensor]:
        if self.is_scaled or self.masters.master_of.keys().isdisjoint(ids):
            return {}
        self.adopt()
        self.link()
        return self.masters.master_of if self.gradients.is_linked else {}

    # A block's work on this optimizer

    def _held_scale(self) -> float | None:
        return _driver.gradient_scale(self._optimizer()) if self._unscales_itself else None

    def open(self, scale: float, carry_all: bool, taken: Container[int]) -> None:
        """Reducers, and blocks that delay, work on `.grad` alone: what they are to see must be carried into it."""
        self.gradients.open(scale / (self._held_scale() or 1.0), None if carry_all else self.local, taken)

    def put_back(self, scale: float, taken: Container[int]) -> None:
        self.gradients.put_back(scale, taken)

    def unscale(self, scale: float, check: Check, taken: Container[int]) -> list[Tensor]:
        held, kept = self._held_scale(), 1.0
        if self._unscales_itself:
            kept = min(scale, held or scale)
            _driver.set_gradient_scale(self._optimizer(), kept)
        return self.gradients.unscale(kept / scale, kept / (held or 1.0), check, taken)

    def pin(self, block: Block, reached: Sequence[Tensor]) -> None:
        if self._is_sharded:
            known = set(map(id, reached))
            waiting = any(is_dtensor(p) and p.requires_grad and id(p) not in known for p in self.gradients.params)
            self.pinned = block if waiting else None

    def may_be_mixed(self) -> bool:
        return not (self._is_sharded or self.keeps_gradients) and has_other_ranks()

    def forget_cleared_overflow(self) -> None:
        overflow = self.overflow
        if overflow is not None and overflow.scaler is not None and self.gradients.largest(overflow.reached) == 0:
            self.overflow = None

    # The step

    def end_delay(self) -> None:
        if self.block is not None and self.phase is Phase.DELAYED:
            self.block.close()

    def settle(self) -> bool:
        """Leave unscaled and checked gradients where the update looks for them. Returns whether to skip it."""
        if self.phase is Phase.IN_BLOCK:
            raise RuntimeError("The gradients are scaled until the amp.scale_loss block ends. Step after it.")
        self.adopt()
        self.end_delay()  # as at the end of an epoch
        self.link()
        self.forget_cleared_overflow()
        if self.block is not None and self.phase is not Phase.SETTLED:
            self.block.check_again()
            self.phase = Phase.SETTLED
        return self.overflow is not None

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around the update: it starts from what was written to the model, and the model gets its result."""
        masters = self.masters
        if not masters.masters:
            yield
            return
        is_served = _driver.serves_the_model(self._optimizer(), masters)
        masters.follow() if is_served else masters.reconcile()
        try:
            yield
        except BaseException:  # a closure can fail after the masters have moved
            is_served = False
            raise
        finally:
            if not is_served or has_none(map(GRAD, masters.weights)):
                masters.reconcile()
                mark_written(masters.weights)
            masters.stamp()

    def note_skip(self) -> None:
        _driver.note_skipped_step(self._optimizer())

    def end(self, skipped: bool) -> None:
        if skipped:
            self.note_skip()
        if self.gradients.is_linked and not self.is_scaled:
            self.gradients.link.spend()
        self.local, self.pinned = set(), None
        self.forget_gradients()
        if skipped:  # the program may go on without clearing them
            self.phase = Phase.UNCHECKED


def all_with_masters() -> list[Step]:
    return [each for each in list(unreduced.listeners) if isinstance(each, Step) and each.masters.masters]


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
            yield step, taken & step._ids
            taken |= step._ids

    @contextlib.contextmanager
    def backward(
        self, loss: Tensor, delay_unscale: bool = False, delay_check: bool = False, carry_all: bool = False
    ) -> Iterator[Tensor]:
        """Yield the scaled loss. An exception puts the earlier gradients back, unless they are still scaled."""
        steps = [step for step in (ref() for ref in self._steps) if step is not None]
        scaled, self._loss = loss.float() * self.scale, loss.detach()
        with contextlib.ExitStack() as undo:
            self.open(steps, carry_all or delay_unscale, undo)
            yield scaled
            self._ask_torchs_ddp(steps)
            if delay_unscale:
                self.delay(steps)
            else:
                self.close(delay_check)
            undo.pop_all()

    def open(self, steps: Sequence[Step], carry_all: bool, undo: contextlib.ExitStack) -> None:
        for step in steps:
            if step.phase is Phase.IN_BLOCK:
                raise RuntimeError("amp.scale_loss blocks for one optimizer cannot nest. End one before the next.")
            step.adopt()
            step.masters.require_weights_were_current()
            step.link()
            step.forget_cleared_overflow()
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
        """Of those not yet spoiled. Each is asked, since that may be a collective."""
        asked = [step for step in steps if step.overflow is None and self.scaler.dynamic]
        return not all([math.isfinite(step.gradients.largest()) for step in asked])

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
