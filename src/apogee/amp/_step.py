"""The one owner of an optimizer's step under mixed precision, from its first backward to the update or the skip."""

from __future__ import annotations

import contextlib
import enum
import weakref
from typing import TYPE_CHECKING, Any, Container, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apogee._runtime import unreduced
from apogee._runtime.shards import has_dtensor, is_dtensor
from apogee._runtime.tensors import HALVES
from apogee._runtime.versions import eager_only, mark_written
from apogee.amp import _driver, _gradients, _modes, _torch_ddp
from apogee.amp._masters import Masters
from apogee.amp._scaler import Check, LossScaler
from apogee.amp._wide import GRAD, Keep
from apogee.optim._groups import has_none

if TYPE_CHECKING:
    from apogee.amp._block import Block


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
        self.ids: frozenset[int] = frozenset()
        self._frozen: list[Tensor] = []
        self._is_sharded = self._unscales_itself = False
        self._serves: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        unreduced.listeners.add(self)
        _torch_ddp.watch()
        if self.with_masters:
            _modes.watch()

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
        self.ids, self._members = frozenset(map(id, self.gradients.params)), self._describe(optimizer)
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

    def serves(self, model: nn.Module) -> bool:
        serves = self._serves.get(model)
        if serves is None:
            params = list(model.parameters())
            serves = not self.masters.master_of.keys().isdisjoint(map(id, params))
            if all(isinstance(param, nn.Parameter) for param in params):  # torch.func swaps them for a while
                self._serves[model] = serves
        return serves

    def before_forward(self) -> None:
        if torch.is_grad_enabled():
            self.masters.fetch()
            self.link(Keep.NARROW)
        else:
            self.masters.reconcile()

    @eager_only
    def before_masters_are_used(self) -> None:
        if self.is_set_up and self.masters.masters:
            self.link(Keep.SPENT)
            if self.masters.masters[-1].grad is None or self.masters.were_weights_written():
                self.masters.reconcile()  # else a step is near, which does this in passing

    @eager_only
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
        self.local |= ids & self.ids if self.is_set_up else ids

    def on_reduced(self, ids: frozenset[int]) -> None:
        self.local = self.local & self.ids - ids
        if self.block is None or self.ids.isdisjoint(ids):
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
        held = self._held_scale()
        kept = min(scale, held or scale) if self._unscales_itself else 1.0
        reached = self.gradients.unscale(kept / scale, kept / (held or 1.0), check, taken)
        if self._unscales_itself:
            _driver.set_gradient_scale(self._optimizer(), kept)
        return reached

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
