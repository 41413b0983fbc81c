"""The optimizer wrapper of Apex's first interface."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

from torch import Tensor

from apogee.amp import disable_casts
from apogee.amp._block import Block
from apogee.amp._scaler import LossScaler
from apogee.amp._state import maybe_print
from apogee.amp._step import Step
from apogee.optim._wrapper import OptimizerWrapper


class OptimWrapper(OptimizerWrapper):
    """An optimizer with a dynamic loss scale for each of the `num_loss` backwards of a step."""

    _INNER = "_optimizer"
    _SAVED = ("_amp_handle", "_loss_scaler", "_loss_idx")

    def __init__(self, optimizer: Any, amp_handle: Any, num_loss: int) -> None:
        self._optimizer, self._amp_handle = optimizer, amp_handle
        self._loss_scaler = [LossScaler("dynamic") for _ in range(num_loss)]
        self._loss_idx = 0

    def __getattr__(self, name: str) -> Any:
        if name == "_own_step":
            return vars(self).setdefault(name, Step(self._optimizer, with_masters=False))
        if name == "_optimizer":  # while a copy is being built
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor) -> Iterator[Tensor]:
        if not self._amp_handle.is_active():
            yield loss
            return
        if self._loss_idx >= len(self._loss_scaler):
            raise RuntimeError(f"More backwards since the last step than num_loss={len(self._loss_scaler)}.")
        with Block([self._own_step], self._loss_scaler[self._loss_idx], self._loss_idx).backward(loss) as scaled:
            yield scaled
        self._loss_idx += 1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        if not self._amp_handle.is_active():
            return self._optimizer.step(closure)
        if closure is not None:
            raise NotImplementedError("wrap_optimizer's step takes no closure. Use amp.initialize, whose step does.")
        skip, self._loss_idx = self._own_step.settle(), 0
        if skip:
            maybe_print("Gradient overflow, skipping update")
        with disable_casts():
            result = None if skip else self._optimizer.step()
        self._own_step.end(skip)
        return result
