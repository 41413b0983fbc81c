"""Decides whether analytic derivatives agree with finite differences."""

from __future__ import annotations

import contextlib
import math
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee.testing import _tensors as tensors
from apogee.testing._ladder import Estimate, climb, confirmed_within, estimates, extrapolate, with_hidden_rounding
from apogee.testing._lines import Line
from apogee.testing._report import MOST_ENTRIES, Mismatch
from apogee.testing._subject import DOUBLE, REFUSALS, SATURATION, Function

_BLUNT = 5e-3  # of the derivatives' size


class Settings(NamedTuple):
    eps: float | None
    atol: float
    rtol: float
    nondet_tol: float


class Case(NamedTuple):
    function: Function
    differenced: Function  # `function`, or the same in float64
    input_names: list[str]
    output_names: list[str]
    settings: Settings
    title: str

    def notes(self) -> list[str]:
        dtypes = {str(variable.dtype)[len("torch.") :] for variable in self.differenced.variables}
        notes = [f"Differences were taken in {' and '.join(sorted(dtypes))}."]
        if not dtypes <= {"float64", "complex128"}:
            notes.append("The function refuses float64 copies of its inputs, or gives other values for them.")
        refusal = self.differenced.refusal
        if refusal is not None:
            notes.append(f"Steps were left out where the function raised {refusal!r}")
        return notes


class Precision(NamedTuple):
    relative: float  # tolerance, as a share of the entry
    overall: float  # and of the largest entry
    negligible: float  # an error bar this small settles a derivative of zero
    most_wobble: float  # the most that the analytic derivative's own rounding may excuse


def _precision(roundoff: float) -> Precision:
    if roundoff == DOUBLE:
        return Precision(2e-7, 1e-10, 1e-10, 1e-9)
    if roundoff < 1e-5:
        return Precision(16 * roundoff, 16 * roundoff, 1e-4, 1e-4)
    return Precision(4 * roundoff, 4 * roundoff, 4 * roundoff, 4 * roundoff)


def rounding_of(function: Function) -> Tensor:
    parts = function.values.split(function.sizes)
    return torch.cat([part * (tensors.roundoff(output) / 2) for part, output in zip(parts, function.outputs)]).abs_()


class Wobble(NamedTuple):
    """Two measures of the rounding in an analytic derivative."""

    nearby: float  # how much it varies between points a few roundings away
    from_double: float  # how far it is from the analytic derivative in float64


def wobble(case: Case, derivatives: Callable[[Function], Sequence[Tensor]]) -> list[Wobble]:
    """For each of `derivatives(function)`.

    The point itself takes no part in the first measure, or a derivative that is wrong only there would excuse itself.
    """
    function, draw, runs = case.function, tensors.random_source(case.function.device, 2), []
    for _ in range(3):
        with function.jittered(draw, function.variables):
            runs.append(derivatives(function))
    nearby = [8 * min(tensors.largest(a - b) for a, b in ((x, y), (y, z), (z, x))) for x, y, z in zip(*runs)]
    from_double = [0.0] * len(nearby)
    if case.differenced is not function:
        with contextlib.suppress(*REFUSALS):  # Then nothing is excused, and the failure at hand is reported.
            pairs = zip(derivatives(function), derivatives(case.differenced))
            from_double = [2 * tensors.largest(own - wide) for own, wide in pairs]
    return list(map(Wobble, nearby, from_double))


class Findings(NamedTuple):
    failures: int = 0
    worst: Sequence[Mismatch] = ()
    fraction: float = 0.0  # the best step for the worst
    is_blunt: bool = False  # whether some error bar could hide a mistake of a percent


class Judge:
    """Judges derivatives in one input. They come in vectors that hold `counts` entries of each output."""

    def __init__(
        self,
        case: Case,
        which: int,
        counts: list[int],
        scales: list[float],
        top: float,
        rounding: Tensor,
        measure_wobble: Callable[[], list[Wobble]],
        stride: float = 1.0,
    ) -> None:
        """`scales` has the size of each output's derivatives, and `top` that of the largest in any input.

        `stride` is how far an entry moves in a step of 1.
        """
        self.case, self.stride = case, stride
        self.top, self.rounding, self.settings = top, rounding, case.settings
        self.counts, self.measure_wobble = counts, measure_wobble
        own = tensors.roundoff(case.function.variables[which])
        self.precisions = [_precision(max(own, tensors.roundoff(output))) for output in case.function.outputs]
        self.scales = scales
        self.relative = self._each([each.relative + self.settings.rtol for each in self.precisions])
        self.absolute = self._each([p.overall * s + self.settings.atol for p, s in zip(self.precisions, scales)])
        self.wobble: Tensor | None = None
        roundoff = tensors.roundoff(case.differenced.variables[which])
        self.first_fraction = self.settings.eps or roundoff ** (1 / 3)
        self.second_fraction = roundoff ** (1 / 5)

    def _each(self, values: list[float]) -> Tensor:
        return torch.cat([self.rounding.new_full((count,), value) for value, count in zip(values, self.counts)])

    def _tolerance(self, analytic: Tensor) -> Tensor:
        return torch.addcmul(self.absolute, self.relative, analytic.abs())

    def settles(self, analytic: Tensor, numerical: Tensor, step: float | Tensor) -> Tensor:
        """Which entries a plain difference confirms. A step that drowns in rounding confirms nothing."""
        close = (analytic - numerical).abs_() - self._tolerance(analytic) <= 0
        return close & (self.rounding <= step * max(self.top / 2, self.settings.atol))

    def examine(
        self, line: Line, analytic: Tensor, settled: Tensor, names: Callable[[int], tuple[str, str]]
    ) -> Findings:
        """Look closely at the entries not yet settled."""
        if self.second_fraction < 0.1:
            (long_step, long_slope), (step, slope) = (line.slope(self.second_fraction / k) for k in (1, 2))
            settled = settled | self.settles(analytic, extrapolate(long_step, long_slope, step, slope), step)
            if bool(settled.all()):
                return Findings()

        ladder = climb(line)
        rounding = with_hidden_rounding(line, ladder, self.rounding)
        first, second, constant = estimates(line, ladder, rounding)
        sharp = second.bar <= torch.maximum(1e-2 * second.slope.abs(), 1e-4 * self._each(self.scales))
        nearer = sharp & ((analytic - second.slope).abs() - second.bar < (analytic - first.slope).abs() - first.bar)
        estimate = Estimate(*(torch.where(nearer, b, a) for a, b in zip(first, second)))
        settled = settled | (constant & (analytic == 0))

        difference, allowed = (analytic - estimate.slope).abs(), self._tolerance(analytic) + estimate.bar
        if bool((~settled & (difference > allowed)).any()):
            allowed = allowed + self._wobble()
        size = torch.maximum(estimate.slope.abs(), estimate.kink).clamp_min(self.top)
        negligible = self._each([each.negligible + self.settings.atol for each in self.precisions])
        error = torch.fmin(estimate.error, confirmed_within(ladder, analytic, rounding))
        vague = ~(error <= torch.maximum(size / 2, negligible))
        wrong = (difference > allowed) | ~analytic.isfinite()
        failed = ~settled & (wrong | vague)
        count = int(failed.sum())
        if not count:
            return Findings(is_blunt=bool((~settled & (estimate.bar > _BLUNT * self._each(self.scales))).any()))
        excess = (difference / allowed).nan_to_num(math.inf).masked_fill(~failed, -1)
        rows = excess.topk(min(count, MOST_ENTRIES)).indices
        columns = (analytic, estimate.slope, estimate.bar, excess, ~wrong)
        found = zip(rows.tolist(), *(column[rows].tolist() for column in columns))
        worst = [Mismatch(*names(row), *rest) for row, *rest in found]
        return Findings(count, worst, float(estimate.fraction[rows[0]]))

    def _wobble(self) -> Tensor:
        """A mistake is the same in float64 unless the function branches on the dtype, and rounding is not.

        So that difference is excused, as far as the function is ill-conditioned or its values show such rounding too.
        """
        if self.wobble is None:
            function, excused = self.case.function, []
            errors = map(tensors.largest, (function.values - self.case.differenced.values).split(function.sizes))
            for measured, precision, scale, error in zip(self.measure_wobble(), self.precisions, self.scales, errors):
                credible = max(min(measured.nearby, scale / 50), min(16 * error, SATURATION) * self.stride)
                usual = min(measured.nearby, precision.most_wobble * max(scale, 1))
                excused.append(max(usual, min(measured.from_double, credible)))
            self.wobble = self._each(excused)
        return self.wobble
