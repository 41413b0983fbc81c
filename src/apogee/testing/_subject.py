"""The function under test: its values, and the derivatives that autograd gives."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from apogee._runtime.tensors import is_expanded
from apogee.testing import _tensors as tensors
from apogee.testing._report import failure

# What a function raises outside its domain, or for a dtype that it does not take
REFUSALS = (RuntimeError, ValueError, TypeError, ArithmeticError, AssertionError, KeyError)
DOUBLE = torch.finfo(torch.float64).eps
SATURATION = 2.0**-20  # what float32 loses in 1 - y or log(1 + y), with room


@contextlib.contextmanager
def left_as_found(args: Sequence[Any]) -> Iterator[None]:
    """Undo what a function writes to its arguments, and what autograd writes to a retained `.grad`."""
    found = [each for _, each in tensors.named_tensors(args) if each.layout is torch.strided]
    values = [(each, each.detach().clone()) for each in found if not is_expanded(each)]
    grads = [(each, each.grad) for each in found if each.retains_grad]
    for each, _ in grads:
        each.grad = None
    try:
        yield
    finally:
        for each, value in values:
            if each.requires_grad or not torch.equal(each, value):
                each.data.copy_(value)
        for each, grad in grads:
            each.grad = grad


class Function:
    """A function at a point. The point moves by writes to its variables, which a module that holds them sees too."""

    def __init__(
        self, func: Callable[..., Any], args: Sequence[Any], variables: list[Tensor], every_output: bool | list[int]
    ) -> None:
        self.func, self.args, self.variables = func, args, variables
        self.device = variables[0].device
        results = tensors.as_tuple(func(*args))
        if isinstance(every_output, list):
            self.chosen = [position for position in every_output if tensors.is_inexact(results[position])]
        else:
            inexact = [position for position, each in enumerate(results) if tensors.is_inexact(each)]
            tracked = [position for position in inexact if results[position].requires_grad]
            self.chosen = [at for at in (inexact if every_output else tracked or inexact) if results[at].numel()]
        self.outputs: list[Tensor] = [results[position] for position in self.chosen]
        self.sizes = [tensors.real_count(output) for output in self.outputs]
        self.origins = [tensors.joined([variable], self.device) for variable in variables]
        self.values = tensors.joined(self.outputs, self.device) if self.outputs else self.origins[0][:0]
        self.refusal: Exception | None = None

    def call(self, args: Sequence[Any] | None = None) -> list[Tensor]:
        results = tensors.as_tuple(self.func(*(self.args if args is None else args)))
        return [results[position] for position in self.chosen]

    def sample(self) -> Tensor:
        """The values now. A step that leaves the domain gives NaN, and the cause is kept for the report."""
        try:
            values = tensors.joined(self.call(), self.device)
        except REFUSALS as error:
            self.refusal = error
        else:
            if values.shape == self.values.shape:
                return values
        return torch.full_like(self.values, math.nan)

    @contextlib.contextmanager
    def moved(self, points: dict[int, Tensor]) -> Iterator[None]:
        try:
            for which, point in points.items():
                self._write(which, point)
            yield
        finally:
            for which in points:
                self._write(which, self.origins[which])

    def jittered(self, draw: Callable[[int], Tensor], like: Sequence[Tensor]) -> ContextManager[None]:
        """Moves every entry by a few roundings of the dtypes of `like`."""
        spreads = [2 * tensors.roundoff(variable) for variable in like]
        return self.moved({at: x * (1 + spreads[at] * draw(len(x))) for at, x in enumerate(self.origins)})

    def _write(self, which: int, point: Tensor) -> None:
        variable = self.variables[which]
        variable.data.copy_(tensors.from_reals(point, variable))

    def gradients(self, output: Tensor, cotangent: Tensor) -> Sequence[Tensor | None]:
        if not output.requires_grad:
            return [None] * len(self.variables)
        return torch.autograd.grad(output, self.variables, cotangent, retain_graph=True, allow_unused=True)

    def pull_back(self, output: Tensor, cotangent: Tensor) -> list[Tensor]:
        """One row of the Jacobian, or a weighted sum of rows, for each variable."""
        grads = self.gradients(output, tensors.from_reals(cotangent, output))
        return [
            torch.zeros_like(origin) if grad is None else tensors.as_reals(grad).to(self.device)
            for grad, origin in zip(grads, self.origins)
        ]

    def tangents(self, directions: dict[int, Tensor]) -> list[Tensor]:
        """The outputs' tangents. Variables that are not listed have none."""
        with forward_ad.dual_level():
            duals = {id(variable): variable.detach() for variable in self.variables}
            for which, direction in directions.items():
                variable = self.variables[which]
                duals[id(variable)] = forward_ad.make_dual(variable.detach().clone(), direction)
            pairs = [forward_ad.unpack_dual(output) for output in self.call(tensors.replaced(self.args, duals))]
            return [torch.zeros_like(primal) if tangent is None else tangent for primal, tangent in pairs]

    def push_forward(self, which: int, direction: Tensor) -> Tensor:
        """One column of the Jacobian, or a weighted sum of columns."""
        tangent = tensors.from_reals(direction, self.variables[which]).clone()
        return tensors.joined(self.tangents({which: tangent}), self.device)


def in_double(function: Function) -> Function:
    """The same function of float64 copies, if it takes them and gives the same values. Otherwise `function`."""
    if all(tensors.roundoff(variable) == DOUBLE for variable in function.variables):
        return function
    copies = {
        id(each): each.detach()
        .to(torch.complex128 if each.is_complex() else torch.float64, copy=True)
        .requires_grad_(each.requires_grad)
        for _, each in tensors.named_tensors(function.args)
        if tensors.is_inexact(each)
    }
    args, variables = tensors.replaced(function.args, copies), tensors.replaced(function.variables, copies)
    try:
        double = Function(function.func, args, variables, function.chosen)
    except REFUSALS:
        return function
    if double.sizes != function.sizes:
        return function
    draw = tensors.random_source(function.device, 1)
    with double.jittered(draw, function.variables):  # A steep function magnifies the roundings inside it as much.
        shifts = double.sample() - double.values
    columns = (each.split(function.sizes) for each in (function.values, double.values, shifts))
    for output, own, wide, shift in zip(function.outputs, *columns):
        size = tensors.largest(own)
        allowed = min(1024 * tensors.roundoff(output) * size + 4 * tensors.largest(shift), 0.1 * size) + SATURATION
        if not bool(((own - wide).abs() <= allowed).all()):
            return function
    # A function that reads the originals from a closure would not see the copies move.
    with function.moved({which: at + draw(len(at)) * (at.abs() + 1) / 8 for which, at in enumerate(function.origins)}):
        drift = (double.sample() - double.values).abs()
    double.refusal = None
    return double if bool((drift <= 1e-12 * tensors.largest(double.values)).all()) else function


def require_repeatable(first: Tensor, second: Tensor, tolerance: float, name: str) -> None:
    if torch.equal(first, second):
        return
    difference = tensors.largest(first - second)
    if difference > tolerance or not torch.equal(first.isfinite(), second.isfinite()):
        raise failure(
            f"Backward is not reentrant: two runs gave gradients of {name} that differ by {difference:.3g}.",
            f"If that is expected, raise nondet_tol, which is {tolerance:g}.",
        )
