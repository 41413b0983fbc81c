"""`train()` and `eval()` of any module give its weights what was written to their masters.

What follows may read them without any code of ours: a submodule, a whole compiled graph or a CUDA graph. The method is
replaced on the class, since FP16_Optimizer never learns of its model.
"""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

from torch import nn

from apogee._runtime.versions import is_watched
from apogee.amp import _masters

_displaced: list[Callable[..., Any]] = []
_thread = threading.local()


@functools.wraps(nn.Module.train)
def _train(self: nn.Module, mode: bool = True) -> Any:
    if is_watched() or vars(_thread).get("is_inside"):
        return _displaced[0](self, mode)
    if not (mode and self.training):  # some loops call `train()` for each step, whose backward checks the weights
        _masters.up_to_date(list(nn.Module.parameters(self)))
    _thread.is_inside = True  # the children have been seen to
    try:
        return _displaced[0](self, mode)
    finally:
        _thread.is_inside = False


def watch() -> None:
    if not _displaced:
        _displaced.append(nn.Module.train)
        nn.Module.train = _train  # type: ignore[method-assign]


def stop_watching() -> None:
    if nn.Module.train is _train:  # or else someone has wrapped ours, and still calls it
        nn.Module.train = _displaced.pop()  # type: ignore[method-assign]
