"""Which gradients still wait for their reduction over the ranks. Data parallelism tells, and amp asks."""

from __future__ import annotations

import weakref
from typing import Callable, Iterable

from torch import Tensor


class Unreduced:
    """Parameters whose gradients are this rank's alone, until `settle` is called or this object is dropped."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.ids = set(map(id, params))
        self.waiting: dict[object, Callable[[], None]] = {}
        _unsettled.add(self)

    def settle(self) -> None:
        _unsettled.discard(self)
        for resume in self.waiting.values():
            resume()


_unsettled: weakref.WeakSet[Unreduced] = weakref.WeakSet()


def postpone(params: Iterable[Tensor], key: object, resume: Callable[[], None]) -> bool:
    """Whether any of `params` waits for a reduction. If so, that reduction calls the latest `resume` of each `key`."""
    ids = set(map(id, params)) if _unsettled else set()
    for unreduced in _unsettled:
        if not unreduced.ids.isdisjoint(ids):
            unreduced.waiting[key] = resume
            return True
    return False
