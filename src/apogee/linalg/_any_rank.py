"""Derivatives of the cofactor matrix at any rank, from an elimination that is never differentiated.

With L A R = diag(d) and X = L E R, the k-th derivative along E_1..E_k is L^T Y R^T / (det(L) det(R)), where

    Y[i_0, i_q(0)] += sign(q) p[i_0..i_k] X_1[i_1, i_q(1)] ... X_k[i_k, i_q(k)]

over all indices and all permutations q of 0..k. p is the product of the d that its indices leave out, and 0 where an
index repeats.
"""

from __future__ import annotations

import itertools
import math
from typing import Sequence

import torch
from torch import Tensor
from torch.linalg import matmul  # amp O1 casts the other spellings to half precision

from apogee.linalg._elimination import Diagonalised, diagonalise
from apogee.linalg._limit import check_memory
from apogee.linalg._scaling import LOG_OF_ZERO, envelope, evening, logs_of, times_power_of_two, widened

_SURE_BITS = 44  # of the 53 that a double has
_ALIKE = 8  # scalings within this many powers of two choose equally good pivots
_LIVE_TENSORS = 4  # how many of n^(k+1) elements exist at once


def cofactor_derivative(matrices: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """All tensors have shape (batch, n, n), with fewer than n directions. Works in double precision."""
    count, n, _ = matrices.shape
    order = len(directions) + 1
    if order > 2:
        check_memory(
            _LIVE_TENSORS * count * n**order * (16 if matrices.is_complex() else 8),
            f"A derivative of order {order} of det (order {order - 1} of adjugate), for {count} x {n} x {n} entries,",
            "Use a lower order, or fewer matrices or directions at a time",
        )
    finite = matrices.isfinite().flatten(1).all(1)[:, None, None]
    wide = widened(matrices).masked_fill(~finite, 0)
    rows, columns = (part.masked_fill(part <= LOG_OF_ZERO, 0) for part in envelope(logs_of(wide)))
    own = rows + columns
    exponents = rows.sum(1, keepdim=True) + columns.sum(2, keepdim=True) - own
    level, scaled = times_power_of_two(wide, -own), []
    for direction in map(widened, directions):
        top = (logs_of(direction).nan_to_num(0, 0) - own).amax((1, 2), keepdim=True).floor()
        scaled.append(times_power_of_two(direction, -own - top))
        exponents = exponents + top

    even = evening(logs_of(level))
    result = _from_diagonal(diagonalise(level, even), scaled, exponents)
    # Pivots that are large in the evened matrix may spread a large row of a direction over the others, and swamp
    # them. The plainly largest pivots never do, but lose small entries: so they only overrule what they can refute.
    if directions and bool(((even - own).amax((1, 2)) - (even - own).amin((1, 2)) > _ALIKE).any()):
        parts = diagonalise(level, own)
        plain = _from_diagonal(parts, scaled, exponents)
        result = torch.where(logs_of(result - plain) > _rounding(parts.sizes, directions), plain, result)
    return (result + torch.zeros_like(own).masked_fill(~finite, math.nan)).to(matrices.dtype)


def _rounding(pivots: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """How far the derivative may be off when each pivot is by a rounding of the first. All are logarithms."""
    first = pivots[:, :1]
    factors = torch.cat([first, torch.maximum(pivots, first - _SURE_BITS)], 1)[
        :, : pivots.shape[1] - len(directions) - 1
    ]
    return sum((logs_of(each).amax((1, 2)) for each in directions), factors.sum(1) - _SURE_BITS)[:, None, None]


def _from_diagonal(parts: Diagonalised, directions: Sequence[Tensor], exponents: Tensor) -> Tensor:
    """The derivative, times 2**exponents."""
    left, right = parts.left, parts.right
    turned = [matmul(matmul(left, direction), right) for direction in directions]
    products, scale = _products_leaving_out(parts.values, len(directions) + 1)
    terms = (_term(products, turned, q) for q in itertools.permutations(range(len(directions) + 1)))
    y = sum(terms, next(terms)) * parts.sign[:, None, None]
    return times_power_of_two(matmul(matmul(left.transpose(1, 2), y), right.transpose(1, 2)), scale + exponents)


def _products_leaving_out(values: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """p, with `rank` indices, as a tensor of about 1 at most and the power of two to multiply it by."""
    n = values.shape[1]
    zero = values == 0
    values = values.masked_fill(zero, 1)
    # Rounding the running sum keeps the product of any number of mantissas near 1.
    running = values.abs().log2().cumsum(1).round()
    exponents = running.diff(dim=1, prepend=torch.zeros_like(running[:, :1]))
    mantissas = times_power_of_two(values, -exponents)
    scale = exponents.masked_fill(zero, LOG_OF_ZERO).topk(n - rank, 1).values.sum(1)
    kept_exponents = _on_axes(exponents.sum(1) - scale, (), rank)
    kept_zeros = _on_axes(zero.sum(1).int(), (), rank)
    for axis in range(rank):
        kept_exponents = kept_exponents - _on_axes(exponents, (axis,), rank)
        kept_zeros = kept_zeros - _on_axes(zero.int(), (axis,), rank)
    products = kept_exponents.exp2_().masked_fill_(kept_zeros > 0, 0)
    for first, second in itertools.combinations(range(1, rank + 1), 2):
        products.diagonal(0, first, second).zero_()
    products = products * _on_axes(mantissas.prod(1), (), rank)
    for axis in range(rank):
        products /= _on_axes(mantissas, (axis,), rank)
    return products, scale[:, None, None]


def _term(products: Tensor, turned: Sequence[Tensor], q: Sequence[int]) -> Tensor:
    """What the permutation `q` adds to Y."""
    rank = len(q)
    term = products
    for row, x in enumerate(turned, 1):
        if q[row] == row:
            term = term * _on_axes(x.diagonal(0, 1, 2), (row,), rank)
        else:
            term = term * _on_axes(x if row < q[row] else x.transpose(1, 2), (row, q[row]), rank)
    summed = [axis + 1 for axis in range(1, rank) if axis != q[0]]
    term = term.sum(summed) if summed else term
    term = term if q[0] else torch.diag_embed(term)
    inversions = sum(a > b for a, b in itertools.combinations(q, 2))
    return -term if inversions % 2 else term


def _on_axes(tensor: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """Spread the dimensions after the batch over `axes`, out of `rank`."""
    return tensor.reshape(tensor.shape[0], *(tensor.shape[-1] if axis in axes else 1 for axis in range(rank)))
