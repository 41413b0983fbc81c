"""Lines through the point, along which the function is differenced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee.testing import _tensors as tensors
from apogee.testing._subject import Function


class Line:
    """Steps are given as fractions of max(|x|, 1). With `weights`, each output is reduced to a weighted sum."""

    def __init__(self, function: Function, which: int, weights: Tensor | None) -> None:
        self.function, self.which, self.weights = function, which, weights
        self.roundoff = tensors.roundoff(function.variables[which])

    def size(self) -> float:
        """The largest magnitude among the entries that move."""
        raise NotImplementedError

    def shortest(self) -> float:
        size = min(1, self.size())  # a pole or a kink may be as near as zero is
        return max(min(1e-11, 1e-7 * size), 2 * self.roundoff * size, 1e-20) if size else 1e-11

    def ends(self, fraction: float) -> tuple[float, Tensor, Tensor]:
        """The step taken, and the function's values that far ahead and behind."""
        raise NotImplementedError

    def project(self, values: Tensor) -> Tensor:
        """The quantities that are compared, from a vector over all output entries."""
        if self.weights is None:
            return values
        return torch.stack([part.sum() for part in (values * self.weights).split(self.function.sizes)])

    def bound(self, errors: Tensor) -> Tensor:
        """How far errors of these sizes can move those quantities."""
        if self.weights is None:
            return errors.abs()
        # The weights' signs are random, so many errors add up like a random walk.
        parts = (errors * self.weights).abs_().split(self.function.sizes)
        return torch.stack([torch.minimum(part.sum(), 4 * part.norm()) for part in parts])

    def slope(self, fraction: float) -> tuple[float, Tensor]:
        step, ahead, behind = self.ends(fraction)
        return step, self.project(ahead.sub_(behind)).div_(2 * step)


class Axis(Line):
    """One entry of one input moves."""

    def __init__(self, function: Function, which: int, position: int, weights: Tensor | None = None) -> None:
        super().__init__(function, which, weights)
        self.data = function.variables[which].data
        self.index, imaginary = tensors.unravel(position, self.data)
        self.origin = self.data[self.index].item()
        self.unit: Any = 1j if imaginary else 1

    def size(self) -> float:
        return abs(self.origin.real if self.unit == 1 else self.origin.imag)

    def ends(self, fraction: float) -> tuple[float, Tensor, Tensor]:
        size = self.size()
        far = size + max(fraction, 2 * self.roundoff * min(size, 1)) * max(size, 1)
        if self.data.dtype is not torch.float64:
            far = torch.tensor(far, dtype=self.data.dtype).item().real
        step = far - size or float("nan")  # both ends are representable, unless the step underflows
        try:
            self.data[self.index] = self.origin + step * self.unit
            ahead = self.function.sample()
            self.data[self.index] = self.origin - step * self.unit
            return step, ahead, self.function.sample()
        finally:
            self.data[self.index] = self.origin


class Direction(Line):
    """All entries of one input move."""

    def __init__(self, function: Function, which: int, direction: Tensor, weights: Tensor) -> None:
        super().__init__(function, which, weights)
        self.direction = direction

    def size(self) -> float:
        return tensors.largest(self.function.origins[self.which])

    def ends(self, fraction: float) -> tuple[float, Tensor, Tensor]:
        function, values = self.function, []
        for step in (fraction, -fraction):
            with function.moved({self.which: function.origins[self.which].add(self.direction, alpha=step)}):
                values.append(function.sample())
        return fraction, values[0], values[1]
