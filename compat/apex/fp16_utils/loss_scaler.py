"""Loss scalers for training loops that unscale and skip steps themselves."""

from __future__ import annotations

import math
from typing import Any, Iterable, Sequence

from torch import Tensor, nn

from apogee.amp._gradients import largest


def to_python_float(t: Any) -> Any:
    """The number in a one-element tensor, or the first entry of a sequence."""
    return t.item() if hasattr(t, "item") else t[0]


class _Scaler:
    cur_scale: float

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def scale_gradient(self, module: nn.Module, grad_in: Sequence[Tensor | None], grad_out: Any) -> tuple[Any, ...]:
        """A backward hook that scales the gradients of a module's inputs."""
        return tuple(None if grad is None else grad * self.loss_scale for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * self.loss_scale).backward(retain_graph=retain_graph)


class LossScaler(_Scaler):
    """A fixed scale. It never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    @staticmethod
    def _has_inf_or_nan(x: Tensor) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """Keep the scale."""


class DynamicLossScaler(_Scaler):
    """A scale that shrinks on overflow, down to 1, and grows after every `scale_window` clean iterations."""

    def __init__(self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000) -> None:
        self.cur_scale, self.scale_factor, self.scale_window = init_scale, scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Whether any gradient holds inf or NaN. Waits for the GPU once."""
        return _any_not_finite(param.grad for param in params)

    @staticmethod
    def _has_inf_or_nan(x: Tensor) -> bool:
        return (x.is_floating_point() or x.is_complex()) and _any_not_finite([x.detach()])

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.cur_scale, self.last_overflow_iter = max(self.cur_scale / self.scale_factor, 1), self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1


def _any_not_finite(tensors: Iterable[Tensor | None]) -> bool:
    return not math.isfinite(largest(tensors))
