"""Derivatives of the cofactor matrix at any rank, from an SVD that is never differentiated.

With A = U diag(s) V^H and X = U^H E V, the k-th derivative along E_1..E_k is det(U) det(V^H) conj(U) Y V^T, where

    Y[i_0, i_q(0)] += sign(q) p[i_0..i_k] X_1[i_1, i_q(1)] ... X_k[i_k, i_q(k)]

over all indices and all permutations q of 0..k. p is the product of the singular values that its indices leave out,
and 0 where an index repeats. Nothing is divided by a singular value, or by a gap between two.
"""

from __future__ import annotations

import itertools
import math
from typing import Sequence

import torch
from torch import Tensor
from torch.linalg import matmul  # amp O1 casts the other spellings to half precision

from apogee.linalg._limit import check_memory

_LIVE_TENSORS = 4  # how many of n^(k+1) elements exist at once
_EXPONENT_OF_ZERO = -(2.0**40)  # below any sum of true exponents, and small enough to add to them exactly


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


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
    # Balancing would scale the directions too, and the large entries that this gives them swamp the others.
    balanced, exponents = (wide, 0.0) if directions else _balance(wide)
    result, scale = _from_svd(balanced, [widened(direction) for direction in directions])
    result = _times_power_of_two(result, scale + exponents)
    return (result + torch.zeros_like(scale).masked_fill(~finite, math.nan)).to(matrices.dtype)


def _balance(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Scale rows, then columns, to about 1. Also gives the power of two by which that divides each cofactor."""
    exponents = torch.zeros((), dtype=torch.float64, device=matrices.device)
    for along, across in ((-1, -2), (-2, -1)):
        own = matrices.abs().amax(along, keepdim=True).log2().floor().clamp(min=_EXPONENT_OF_ZERO)
        matrices = _times_power_of_two(matrices, -own)
        exponents = exponents + own.sum(across, keepdim=True) - own
    return matrices, exponents


def _times_power_of_two(values: Tensor, exponents: Tensor) -> Tensor:
    exponents = exponents.clamp(-2046, 2046)
    half = (exponents / 2).floor()  # the whole power may overflow where the product does not
    return values * half.exp2() * (exponents - half).exp2()


def _from_svd(matrices: Tensor, directions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The derivative, as a tensor and the power of two to multiply it by."""
    # On the host: a GPU's default SVD is iterative and less accurate, and its other one takes one matrix at a time.
    u, values, vh = torch.linalg.svd(matrices.cpu())
    phase = (torch.linalg.det(u) * torch.linalg.det(vh))[:, None, None]
    left, right = (factor.conj().resolve_conj().to(matrices.device) for factor in (u, vh))
    rotated = [matmul(matmul(left.transpose(1, 2), direction), right.transpose(1, 2)) for direction in directions]
    products, scale = _products_leaving_out(values.to(matrices.device), len(directions) + 1)
    terms = (_term(products, rotated, q) for q in itertools.permutations(range(len(directions) + 1)))
    y = sum(terms, next(terms)).to(left.dtype)
    return matmul(matmul(left * phase.to(left.device), y), right), scale


def _products_leaving_out(values: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """p, with `rank` indices, as a tensor of at most 1 and the power of two to multiply it by."""
    n = values.shape[1]
    zero = values == 0
    logs = values.masked_fill(zero, 1).log2()
    scale = logs[:, : n - rank].sum(1).ceil()
    kept_logs = _on_axes(logs.sum(1) - scale, (), rank)
    kept_zeros = _on_axes(zero.sum(1).int(), (), rank)
    for axis in range(rank):
        kept_logs = kept_logs - _on_axes(logs, (axis,), rank)
        kept_zeros = kept_zeros - _on_axes(zero.int(), (axis,), rank)
    products = kept_logs.exp2_().masked_fill_(kept_zeros > 0, 0)
    for first, second in itertools.combinations(range(1, rank + 1), 2):
        products.diagonal(0, first, second).zero_()
    return products, scale[:, None, None]


def _term(products: Tensor, rotated: Sequence[Tensor], q: Sequence[int]) -> Tensor:
    """What the permutation `q` adds to Y."""
    rank = len(q)
    term = products
    for row, x in enumerate(rotated, 1):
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
