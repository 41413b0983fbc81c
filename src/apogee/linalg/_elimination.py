"""Gaussian elimination to a diagonal, at any rank.

Once the pivots are chosen, scaling a row or a column by a power of two scales every step exactly. An SVD has no such
property: it loses whatever is small beside the largest entry.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from apogee._runtime.versions import TORCH
from apogee.linalg._scaling import logs_of


class Diagonalised(NamedTuple):
    """left @ A @ right = diag(values), and det(left) * det(right) = sign."""

    left: Tensor
    values: Tensor
    right: Tensor
    sign: Tensor
    sizes: Tensor  # the values' logarithms, with their bonus


def diagonalise(matrices: Tensor, bonus: Tensor) -> Diagonalised:
    """Each pivot is the entry that is largest when multiplied by 2**bonus."""
    count, n, _ = matrices.shape
    batch = torch.arange(count)
    factors, bonus = (each.to("cpu", copy=True) for each in (matrices, bonus))  # for a long loop of small steps
    rows, columns = torch.arange(n).repeat(2, count, 1)
    swaps = torch.zeros(count, dtype=torch.int64)
    for step in range(n - 1):
        place = logs_of(factors[:, step:, step:]).add_(bonus[:, step:, step:]).flatten(1).argmax(1)
        row, column = step + place.div(n - step, rounding_mode="floor"), step + place % (n - step)
        for index, tensors in ((row, (factors, bonus, rows)), (column, (_t(factors), _t(bonus), columns))):
            for tensor in tensors:
                tensor[batch, index], tensor[:, step] = tensor[:, step].clone(), tensor[batch, index]
            swaps += index != step
        pivot, down = factors[:, step, step, None], factors[:, step + 1 :, step]
        down /= pivot.masked_fill(pivot == 0, 1)  # then all that is left is zero
        factors[:, step + 1 :, step + 1 :].addcmul_(down[:, :, None], factors[:, step, None, step + 1 :], value=-1)
    values = factors.diagonal(0, 1, 2)
    lower, upper = factors.tril(-1), factors.triu(1) / values.masked_fill(values == 0, 1)[:, :, None]
    left, right = _unit_lower_inverse(lower, rows), _t(_unit_lower_inverse(_t(upper), columns))
    parts = (left, values, right, 1 - 2 * (swaps % 2), logs_of(values) + bonus.diagonal(0, 1, 2))
    return Diagonalised(*(part.to(matrices.device) for part in parts))


def _t(matrices: Tensor) -> Tensor:
    return matrices.transpose(1, 2)


def _unit_lower_inverse(below: Tensor, order: Tensor) -> Tensor:
    """The inverse of I + below, times the permutation that puts rows in `order`."""
    permutation = torch.eye(below.shape[1], dtype=below.dtype)[order]
    if TORCH >= (1, 11):
        return torch.linalg.solve_triangular(below, permutation, upper=False, unitriangular=True)
    return torch.triangular_solve(permutation, below, upper=False, unitriangular=True)[0]
