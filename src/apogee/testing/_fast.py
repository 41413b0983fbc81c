"""Checks a random weighted sum of each output along a random direction in each input."""

from __future__ import annotations

import functools
from typing import Sequence

import torch
from torch import Tensor

from apogee.testing import _tensors as tensors
from apogee.testing._judge import Case, Judge, rounding_of, wobble
from apogee.testing._lines import Axis, Direction
from apogee.testing._report import Mismatch, entry_name, report
from apogee.testing._subject import Function, require_repeatable

_SPOTS = 4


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

    def afresh(self, direction: Tensor, function: Function) -> list[Tensor]:
        pairs = zip(function.call(), self.weights.split(function.sizes))
        return [function.pull_back(output, part)[self.which].dot(direction) for output, part in pairs]

    def steepness(self) -> Tensor:
        return torch.stack(list(self.grads)).abs_().amax(0)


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
        return torch.stack(self.afresh(direction, self.function))

    def afresh(self, direction: Tensor, function: Function) -> list[Tensor]:
        terms = function.push_forward(self.which, direction) * self.weights
        return [part.sum() for part in terms.split(function.sizes)]

    def steepness(self) -> Tensor:
        """Forward mode cannot tell, so this is a random choice."""
        return self.direction.abs()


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


def _spot_checks(case: Case, side: _Reverse | _Forward, rounding: Tensor) -> list[Mismatch]:
    """Checks the steepest entries one by one, since a step along one entry is exact."""
    which, outputs, steepness = side.which, case.output_names, side.steepness()
    for position in steepness.topk(min(_SPOTS, len(steepness))).indices.tolist():
        axis, unit = Axis(case.differenced, which, position, side.weights), torch.zeros_like(side.direction)
        unit[position] = 1
        slopes = side.along(unit)
        scales = slopes.abs().tolist()
        measure = functools.partial(wobble, case, functools.partial(side.afresh, unit))
        judge = Judge(case, which, [1] * len(outputs), scales, max(scales), axis.bound(rounding), measure)
        name = entry_name(case.input_names[which], case.function.variables[which], position)
        found = judge.examine(axis, slopes, slopes == 0, functools.partial(_names, name, outputs))
        if any(not entry.inconclusive for entry in found.worst):
            return list(found.worst)
    return []


def _names(name: str, outputs: list[str], row: int) -> tuple[str, str]:
    return name, outputs[row]


def _failures(case: Case, side: _Reverse | _Forward, top: float, rounding: Tensor) -> tuple[Sequence[Mismatch], str]:
    """The outputs that fail for one input, and a line about the entry most to blame."""
    which, name, outputs = side.which, case.input_names[side.which], case.output_names
    line = Direction(case.differenced, which, side.direction, side.weights)
    measure = functools.partial(wobble, case, functools.partial(side.afresh, side.direction))
    stride = tensors.largest(side.direction)
    judge = Judge(case, which, [1] * len(outputs), side.scales, top, line.bound(rounding), measure, stride)
    step, slope = line.slope(judge.first_fraction)
    settled = judge.settles(side.slopes, slope, step)
    if bool(settled.all()):
        return [], ""
    count, worst, fraction, is_blunt = judge.examine(
        line, side.slopes, settled, functools.partial(_names, name, outputs)
    )
    if not count or worst[0].inconclusive:
        return _spot_checks(case, side, rounding) if is_blunt else worst, ""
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
