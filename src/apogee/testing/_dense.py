"""Checks every entry of the Jacobian."""

from __future__ import annotations

import functools
from typing import Iterator, Sequence

import torch
from torch import Tensor

from apogee.testing import _tensors as tensors
from apogee.testing._judge import Case, Judge, Wobble, rounding_of, wobble
from apogee.testing._lines import Axis
from apogee.testing._report import Mismatch, entry_name, report
from apogee.testing._subject import Function, require_repeatable

MOST_BYTES = 2**30  # for one Jacobian
MOST_ENTRIES = 10**5  # of the inputs, and of the outputs: each costs two calls or two backward passes
_ENTRIES_AT_ONCE = 2**18
_MOST_FAILED_COLUMNS = 32  # each costs some 60 calls


def require_room(function: Function) -> None:
    rows, columns = sum(function.sizes), sum(len(origin) for origin in function.origins)
    if 8 * rows * columns > MOST_BYTES:
        raise RuntimeError(
            f"The Jacobian has {rows:,} x {columns:,} entries and needs {8 * rows * columns / 2**30:,.1f} GiB, "
            f"over the limit of {MOST_BYTES / 2**30:g} GiB. Pass fast_mode=True, or use smaller inputs."
        )
    for count, kind in ((columns, "inputs"), (rows, "outputs")):
        if count > MOST_ENTRIES:
            raise RuntimeError(
                f"The {kind} have {count:,} entries, over the limit of {MOST_ENTRIES:,}, and each is checked by "
                "calls of its own. Pass fast_mode=True, or use smaller inputs."
            )


def _unit_vectors(count: int, device: torch.device) -> Iterator[Tensor]:
    for position in range(count):
        vector = torch.zeros(count, dtype=torch.float64, device=device)
        vector[position] = 1
        yield vector


def _jacobians(function: Function, forward: bool, outputs: list[Tensor] | None = None) -> list[Tensor]:
    """For each variable, a matrix with a row for each of its entries and a column for each output entry."""
    jacobians = [origin.new_empty(len(origin), len(function.values)) for origin in function.origins]
    if forward:
        for which, jacobian in enumerate(jacobians):
            for position, direction in enumerate(_unit_vectors(len(jacobian), function.device)):
                jacobian[position] = function.push_forward(which, direction)
        return jacobians
    column = 0
    for output, size in zip(outputs or function.call(), function.sizes):
        for cotangent in _unit_vectors(size, function.device):
            for jacobian, grad in zip(jacobians, function.pull_back(output, cotangent)):
                jacobian[:, column] = grad
            column += 1
    return jacobians


def _names(case: Case, which: int, position: int, row: int) -> tuple[str, str]:
    function, output = case.function, 0
    while row >= function.sizes[output]:
        row -= function.sizes[output]
        output += 1
    return (
        entry_name(case.input_names[which], function.variables[which], position),
        entry_name(case.output_names[output], function.outputs[output], row),
    )


def _failures(case: Case, which: int, jacobian: Tensor, judge: Judge) -> Iterator[tuple[int, Sequence[Mismatch]]]:
    """The count and the worst of the failures in each entry of one input."""
    batch = max(_ENTRIES_AT_ONCE // jacobian.shape[1], 1)
    for start in range(0, len(jacobian), batch):
        analytic = jacobian[start : start + batch]
        axes = [Axis(case.differenced, which, start + offset) for offset in range(len(analytic))]
        # An explicit eps is a step, as it is for torch.
        fractions = [judge.first_fraction / (max(axis.size(), 1) if case.settings.eps else 1) for axis in axes]
        steps, slopes = zip(*(axis.slope(fraction) for axis, fraction in zip(axes, fractions)))
        settled = judge.settles(analytic, torch.stack(slopes), analytic.new_tensor(steps)[:, None])
        for offset in (~settled.all(1)).nonzero()[:, 0].tolist():
            names = functools.partial(_names, case, which, start + offset)
            found = judge.examine(axes[offset], analytic[offset], settled[offset], names)
            if found.failures:
                yield found.failures, found.worst


def check(case: Case, forward: bool) -> None:
    function, sizes = case.function, case.function.sizes
    jacobians = _jacobians(function, forward, function.outputs)
    if not forward:
        for name, first, second in zip(case.input_names, jacobians, _jacobians(function, False, function.outputs)):
            require_repeatable(first, second, case.settings.nondet_tol, name)
    scales = [[tensors.largest(block) for block in jacobian.split(sizes, 1)] for jacobian in jacobians]
    top, rounding = max(map(max, scales)), rounding_of(case.differenced)

    @functools.lru_cache(None)
    def wobbles() -> list[Wobble]:
        return wobble(case, lambda subject: [b for each in _jacobians(subject, forward) for b in each.split(sizes, 1)])

    def wobble_of(which: int) -> list[Wobble]:
        return wobbles()[which * len(sizes) : (which + 1) * len(sizes)]

    entries: list[Mismatch] = []
    total, culprits, stopped = 0, [], False
    for which, jacobian in enumerate(jacobians):
        judge = Judge(case, which, sizes, scales[which], top, rounding, functools.partial(wobble_of, which))
        for failed_columns, (count, worst) in enumerate(_failures(case, which, jacobian, judge), 1):
            total += count
            entries += worst
            if failed_columns == 1:
                culprits.append(case.input_names[which])
            if failed_columns == _MOST_FAILED_COLUMNS:
                stopped = True
                break
    if total:
        headline = (
            f"{case.title} failed in {'forward' if forward else 'reverse'} mode at {'at least ' * stopped}{total} "
            f"of {sum(each.numel() for each in jacobians)} Jacobian entries, in {', '.join(culprits)}. The worst:"
        )
        raise report(headline, entries, case.notes())
