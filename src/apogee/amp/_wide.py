"""A float32 gradient as the `.grad` of a 16-bit weight, which lets the weight and its master hold the same tensor."""

from __future__ import annotations

import enum
import operator
import sys
import weakref
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._runtime.versions import is_zero_tensor
from apogee.amp._masters import Masters
from apogee.amp._scaler import Check
from apogee.optim._groups import identical

GRAD = operator.attrgetter("grad")
_HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")
_SPENT = "_amp_spent_at"  # on a gradient: its version after the step that used it
_links: weakref.WeakSet[Link] = weakref.WeakSet()


class Keep(enum.Enum):
    """What a weight may go on holding alone."""

    SPENT = "the gradient that the last step used, for programs that read it"
    NARROW = "a 16-bit gradient from a plain backward, for a reducer that is about to add to it"


def _any_tensor(grads: Iterable[Tensor | None]) -> bool:
    return not set(map(type, grads)) <= {type(None)}


def attach(weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    if _HAS_GRAD_DTYPE:
        for weight, grad in zip(weights, grads):
            weight.grad_dtype, weight.grad = None, grad  # type: ignore[attr-defined]
        return
    for weight, grad in zip(weights, grads):
        if grad is None or grad.dtype is weight.dtype:
            weight.grad = grad
        else:  # torch compares the dtypes only at the assignment
            values, grad.data = grad.data, grad.data.to(weight.dtype) if grad.is_sparse else weight.data
            try:
                weight.grad = grad
            finally:
                grad.data = values


def expect_own_dtype(weights: Sequence[Tensor]) -> None:
    """Before a backward, for weights without wide gradients: reducers have buckets of the weights' dtype."""
    for weight in weights if _HAS_GRAD_DTYPE else ():
        weight.grad_dtype = weight.dtype  # type: ignore[attr-defined]


def scaled_copies(grads: Sequence[Tensor], likes: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Each gradient times `factor`, in the dtype of its like."""
    copies, sources, targets = [], [], []
    for grad, like in zip(grads, likes):
        if grad.requires_grad or is_zero_tensor(grad):
            copies.append((grad * factor).to(like.dtype))
        else:
            copies.append(torch.empty_like(grad, dtype=like.dtype))
            sources.append(grad)
            targets.append(copies[-1])
    Check(wanted=False).run(jobs.scale, [sources, targets], factor)
    return copies


class Link:
    """Keeps the two `.grad`s of each weight and master one tensor. Writes in place need no help; assignments do."""

    def __init__(self, masters: Masters) -> None:
        self._masters = masters
        self._known: dict[int, Tensor | None] = {}  # by the master's id: what both last held, if anything
        _links.add(self)

    def join(self, grads: Sequence[Tensor | None]) -> None:
        attach(self._masters.weights, grads)
        for master, grad in zip(self._masters.masters, grads):
            master.grad = grad
        self._known = dict(zip(self._masters.weight_of, grads))
        _spare_the_compiler()

    def part(self) -> None:
        if _any_tensor(map(GRAD, self._masters.masters)):
            for master in self._masters.masters:
                master.grad = None
        self._known = {}

    def spend(self) -> None:
        """A step takes the masters' gradients. The model's stay to be read, and count again only once written."""
        for grad in map(GRAD, self._masters.weights):
            if grad is not None:
                setattr(grad, _SPENT, grad._version)
        self.part()

    def update(self, keep: Keep | None) -> None:
        """Give both what the program has assigned to either. If it assigned to both, a tensor wins over None."""
        weights, masters = self._masters.weights, self._masters.masters
        seen, held = list(map(GRAD, weights)), list(map(GRAD, masters))
        if identical(seen, held):
            self._known = dict(zip(self._masters.weight_of, held)) if _any_tensor(held) else {}
            return
        chosen, alone = [], []
        for weight, master, own, grad in zip(weights, masters, seen, held):
            known = self._known.get(id(master))
            if own is not None and own is not grad and getattr(own, _SPENT, None) == own._version:
                alone += [(weight, own)] if grad is None and keep is Keep.SPENT else []
                own = None
            winner = grad if own is known or (grad is not known and grad is not None) else own
            if keep is Keep.NARROW and winner is not None and winner.dtype is not master.dtype:
                alone.append((weight, winner))
                winner = None
            chosen.append(winner)
        narrow = [row for row, grad in enumerate(chosen) if grad is not None and grad.dtype is not masters[row].dtype]
        for row, wide in zip(narrow, scaled_copies([chosen[row] for row in narrow], [masters[r] for r in narrow], 1.0)):
            chosen[row] = wide
        self.join(chosen)
        attach([weight for weight, _ in alone], [grad for _, grad in alone])


# While torch.compile traces, it copies each parameter with its `.grad`, and refuses one of another dtype.
_hidden: list[tuple[Tensor, Tensor]] = []


def _hide(*_: Any) -> None:
    for weight in [weight for link in list(_links) for weight in link._masters.weights]:
        if weight.grad is not None and weight.grad.dtype is not weight.dtype:
            _hidden.append((weight, weight.grad))
            weight.grad = None


def _show(*_: Any) -> None:
    attach([weight for weight, _ in _hidden], [grad for _, grad in _hidden])
    _hidden.clear()


def _spare_the_compiler() -> None:
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler is not None and _hide not in handler.start_callbacks:  # torch._dynamo.reset() drops them
        handler.register_start_callback(_hide)
        handler.register_end_callback(_show)
