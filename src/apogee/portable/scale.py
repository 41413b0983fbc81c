"""Scaled copies and sums."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.portable.batch import Batch, factor_is
from apogee.portable.rows import Rows, set_flag
from apogee.runtime.rules import PerTensor, Scalar
from apogee.runtime.versions import is_zero_tensor


def scale(rows: Rows, factor: Scalar, *, flag: Tensor | None = None) -> None:
    """[x, out]: out = x * factor, or [x] in place. The flag is set if x holds inf or NaN."""
    for xs, *outputs in rows.batches():
        if flag is not None:
            set_flag(flag, xs.read().any_not_finite())
        if outputs:
            outputs[0].store(xs.read().scaled(factor))
        elif not factor_is(factor, 1) and not is_zero_tensor(xs.tensors[0]):
            xs.store(xs.edit().mul_(factor))


def axpby(
    rows: Rows,
    a: Scalar | PerTensor,
    b: Scalar | PerTensor,
    *,
    flags: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """[x, y, out]: out = a * x + b * y, or [x, y] into x. Each flag is set if its list holds inf or NaN."""
    for xs, ys, *outputs in rows.batches():
        x, y = xs.read(), ys.read()
        for flag, values in zip(flags, (x, y)):
            if flag is not None:
                set_flag(flag, values.any_not_finite())
        if x.tensors[0].layout is torch.strided:
            total = (x * xs.pick(a)).add_(y * ys.pick(b))
        else:  # torch adds a sparse tensor to a dense one, but not the reverse
            total = (y * ys.pick(b)).add_(x * xs.pick(a))
        (outputs[0] if outputs else xs).store(total)


def refresh_masters(rows: Rows) -> None:
    """[weight, master]: where the master no longer rounds to the weight, somebody changed the weight. Take it."""
    for weights, masters in rows.batches():
        master = masters.read()
        triples = zip(weights.rounded(master).tensors, weights.read().tensors, master.tensors)
        masters.store(Batch([torch.where(seen == weight, kept, weight) for seen, weight, kept in triples], False))
