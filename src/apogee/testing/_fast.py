"""Checks a random weighted sum of each output along a random direction in each input."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import torch
from torch import Tensor

from apogee.testing import _tensors as tensors
from apogee.testing._judge import Case, Judge, rounding_of, wobble
from apogee.testing._lines import Direction
from apogee.testing._report import Mismatch, entry_name, report
from apogee.testing._subject import require_repeatable


def _lean(vector: Tensor, towards: Tensor, length: float) -> Tensor:
    """Keep the product of the two away from zero, where a wrong factor would not show."""
    if not 0 < length < float("inf"):
        return vector
    return vector.add(towards, alpha=(1 if float(vector.dot(towards)) >= 0 else -1) / length)


def _rounded(values: Tensor, like: Tensor) -> Tensor:
    """The numbers that autograd will really be given."""
    return tensors.as_reals(tensors.from_reals(values, like)).to(values.device)


class _Reverse:
    """The analytic side for one input, from the gradients of the weighted sums."""

    def __init__(self, case: Case, which: int, random: Tensor, weights: Tensor, grads: Sequence[Tensor]) -> None:
        self.function, self.which, self.weights, self.grads = case.function, which, weights, grads
        reach = case.function.origins[which].abs().clamp_min_(1)
        stretched = [grad * reach for grad in grads]
        self.scales = [float(each.norm()) for each in stretched]
        for each, length in zip(stretched, self.scales):
            random = _lean(random, each, length)
        self.direction = random * reach
        self.slopes = self.along(self.direction)

    def along(self, direction: Tensor) -> Tensor:
        return torch.stack([grad.dot(direction) for grad in self.grads])

    def terms(self) -> list[Tensor]:
        """Afresh, the terms that add up to each slope."""
        pairs = zip(self.function.call(), self.weights.split(self.function.sizes))
        return [self.function.pull_back(output, part)[self.which] * self.direction for output, part in pairs]


class _Forward:
    """The analytic side for one input, from the outputs' tangents."""

    def __init__(self, case: Case, which: int, random: Tensor, weights: Tensor) -> None:
        function = self.function = case.function
        self.which = which
        self.direction = _rounded(random * function.origins[which].abs().clamp_min_(1), function.variables[which])
        tangents = function.push_forward(which, self.direction).split(function.sizes)
        self.scales = [float(each.norm()) for each in tangents]
        parts = [_lean(*each) for each in zip(weights.split(function.sizes), tangents, self.scales)]
        self.weights = torch.cat(parts)
        self.slopes = torch.stack([part.dot(tangent) for part, tangent in zip(parts, tangents)])

    def along(self, direction: Tensor) -> Tensor:
        return torch.stack([part.sum() for part in self.terms(direction)])

    def terms(self, direction: Tensor | None = None) -> list[Tensor]:
        tangents = self.function.push_forward(self.which, self.direction if direction is None else direction)
        return list((tangents * self.weights).split(self.function.sizes))


def _worst_entry(case: Case, side: _Reverse | _Forward, output: int, fraction: float) -> int:
    """Halve the input until one entry is left, keeping the half that disagrees more."""
    if isinstance(side, _Reverse) and not bool(side.grads[output].isfinite().all()):
        return int((~side.grads[output].isfinite()).nonzero()[0])

    def disagreement(start: int, stop: int) -> float:
        direction = torch.zeros_like(side.direction)
        direction[start:stop] = side.direction[start:stop]
        slope = Direction(case.differenced, side.which, direction, side.weights).slope(fraction)[1]
        return float((side.along(direction) - slope)[output].abs().nan_to_num(float("inf")))

    start, stop = 0, len(side.direction)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if disagreement(start, middle) >= disagreement(middle, stop) else (middle, stop)
    return start


def _wobble(case: Case, side: _Reverse | _Forward) -> list[float]:
    return wobble(case.function, lambda: [terms.sum() for terms in side.terms()])


def _failures(case: Case, side: _Reverse | _Forward, top: float, rounding: Tensor) -> tuple[list[Mismatch], str]:
    """The outputs that fail for one input, and a line about the entry most to blame."""
    which, name, outputs = side.which, case.input_names[side.which], case.output_names
    line = Direction(case.differenced, which, side.direction, side.weights)
    measure: Callable[[], list[float]] = functools.partial(_wobble, case, side)
    judge = Judge(case, which, [1] * len(outputs), side.scales, top, line.bound(rounding), measure)
    step, slope = line.slope(judge.first_fraction)
    settled = judge.settles(side.slopes, slope, step)
    if bool(settled.all()):
        return [], ""
    count, worst, fraction = judge.examine(line, side.slopes, settled, lambda row: (name, outputs[row]))
    if not count or worst[0].inconclusive:
        return worst, ""
    output = outputs.index(worst[0].output)
    position = _worst_entry(case, side, output, fraction)
    line.direction = torch.zeros_like(side.direction)
    line.direction[position] = reach = max(abs(float(case.function.origins[which][position])), 1)
    if isinstance(side, _Reverse):
        analytic = float(side.grads[output][position])
    else:
        analytic = float(side.along(line.direction / reach)[output])
    return worst, (
        f"Halving leads to {entry_name(name, case.function.variables[which], position)}: the sum of {outputs[output]} "
        f"has analytic {analytic:.10g}, numerical {float(line.slope(fraction)[1][output]) / reach:.10g}."
    )


def check(case: Case, forward: bool) -> None:
    function = case.function
    draw = tensors.random_source(function.device, 0)
    parts = [_rounded(draw(size), output) for size, output in zip(function.sizes, function.outputs)]
    weights = torch.cat(parts)
    randoms = {which: draw(len(origin)) for which, origin in enumerate(function.origins) if len(origin)}
    sides: Sequence[_Reverse | _Forward]
    if forward:
        sides = [_Forward(case, which, random, weights) for which, random in randoms.items()]
    else:
        grads = []
        for output, part in zip(function.outputs, parts):
            grads.append(function.pull_back(output, part.clone()))
            for name, first, second in zip(case.input_names, grads[-1], function.pull_back(output, part.clone())):
                require_repeatable(first, second, case.settings.nondet_tol, name)
        sides = [_Reverse(case, at, random, weights, [each[at] for each in grads]) for at, random in randoms.items()]

    top = max((scale for side in sides for scale in side.scales if scale < float("inf")), default=0.0)
    rounding = rounding_of(case.differenced)
    results = [_failures(case, side, top, rounding) for side in sides]
    entries = [entry for worst, _ in results for entry in worst]
    if entries:
        headline = (
            f"{case.title} failed in {'forward' if forward else 'reverse'} mode for {len(entries)} of "
            f"{len(sides) * len(parts)} pairs of input and output, on random sums along random directions:"
        )
        blame = [line for _, line in results if line][:8]
        raise report(headline, entries, [*blame, *case.notes(), "fast_mode=False checks each entry."])
