"""Where amp meets what moves gradients between ranks. Neither side imports the other, and without amp this is free.

A reducer reports with `left_local` and `reduced`, and reduces the `.grad` of what `holders` gives it. Amp then keeps
local gradients within reach of the next reduction, and looks for an overflow only once all ranks would find the same.
An optimizer that takes the gradients out of `.grad` reports likewise, and offers `KeptGradients`.
"""

from __future__ import annotations

import abc
import weakref
from typing import Iterable, Mapping

from torch import Tensor


class Listener(abc.ABC):
    """Amp's side, for one optimizer. Parameters go by their ids, and some may be another optimizer's."""

    @abc.abstractmethod
    def on_left_local(self, ids: frozenset[int]) -> None: ...

    @abc.abstractmethod
    def on_reduced(self, ids: frozenset[int]) -> None: ...

    @abc.abstractmethod
    def holders(self, ids: frozenset[int]) -> Mapping[int, Tensor]: ...


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def _ids(params: Iterable[Tensor]) -> frozenset[int]:
    return frozenset(map(id, params) if listeners else ())


def left_local(params: Iterable[Tensor]) -> None:
    """Call this in each backward that adds to the gradients of the model's `params` and does not reduce them."""
    ids = _ids(params)
    for listener in list(listeners):
        listener.on_left_local(ids)


def reduced(params: Iterable[Tensor]) -> None:
    """Call this once a reduction, in a backward or by hand, has written the gradients of the model's `params`."""
    ids = _ids(params)
    for listener in list(listeners):
        listener.on_reduced(ids)


def holders(params: Iterable[Tensor]) -> list[Tensor]:
    """For a reduction by hand: the tensor whose `.grad` and dtype stand for those of each of the model's `params`.

    Outside `scale_loss`, the gradient of a 16-bit weight that has a master is float32, and the master holds it.
    """
    params = list(params)
    ids, found = _ids(params), {}  # type: ignore[var-annotated]
    for listener in list(listeners):
        found.update(listener.holders(ids))
    return [found.get(id(param), param) for param in params]


class KeptGradients(abc.ABC):
    """`optimizer._kept_gradients`, of an optimizer that keeps gradients and masters in its own way.

    Amp makes no masters for it and leaves `.grad` alone. It multiplies by the scale before a backward and by the
    inverse after it, and leaves out the `step` that an overflow has spoiled.
    """

    @abc.abstractmethod
    def multiply(self, factor: float) -> None:
        """Scale all gradients so far, reduced or not, but none that arrive later. It must not communicate."""

    def multiply_for_backward(self, factor: float) -> None:
        """The same as a block opens. Its backward may take place on the other ranks only."""
        self.multiply(factor)

    def multiply_after_backward(self, factor: float) -> None:
        """The same as a block ends well. A rank that had no backward may first join in the others' reduction."""
        self.multiply(factor)

    @abc.abstractmethod
    def norm(self) -> float:
        """The norm of all gradients, or 0 without any. All ranks call it together, and get the same."""
