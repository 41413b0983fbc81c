"""Derivatives of the cofactor matrix: from the inverse where that is accurate, else by elimination."""

from __future__ import annotations

import cmath
import math
from typing import Sequence

import torch
from torch import Tensor
from torch.linalg import matmul, vector_norm  # amp O1 casts the other spellings

from apogee._runtime.versions import TORCH, autocast_dtype
from apogee.linalg import _any_rank, _private
from apogee.linalg._scaling import widened

_MATRIX = (-2, -1)
# The inverse counts as rank one above this, which is where its largest singular value is 100 times the next.
_RANK_ONE = 1 - 1e-4
_EVEN = 64  # no pivot of an evenly scaled matrix is this much smaller than its largest entry
_MOST_GAIN = 1024  # of an entry times that of the inverse: by this factor, the terms of a first derivative cancel
_RESIDUAL = 8  # roundings for each row
_LOG_ROUNDING = 1e-12
_TINY = {torch.float32: 2.0**-126, torch.complex64: 2.0**-126, torch.float64: 2.0**-1022, torch.complex128: 2.0**-1022}


class Inverse:
    """det(A) and A^-T, which all derivatives at A share.

    They must come from one LU: only then do their errors cancel in the product when A is nearly singular.
    """

    __slots__ = ("det", "diagonal", "transposed")

    def __init__(self, det: Tensor, lu: Tensor, pivots: Tensor) -> None:
        identity = torch.eye(lu.shape[-1], dtype=lu.dtype, device=lu.device)
        if lu.dim() > 2:
            identity, det = identity.expand_as(lu), det[..., None, None]
        self.det = det
        self.diagonal = lu.diagonal(0, -2, -1)
        self.transposed = (
            torch.linalg.lu_solve(lu, pivots, identity) if TORCH >= (1, 13) else torch.lu_solve(identity, lu, pivots)
        )

    def is_plainly_sound(self, matrix: Tensor) -> bool:
        """A quick test of the whole batch for underflow and for uneven scales, which errs towards False."""
        diagonal = self.diagonal
        *batch, n = diagonal.shape
        smallest = vector_norm(diagonal, -math.inf).item() if batch else min(map(abs, diagonal.tolist()))
        return min(smallest, 1.0) ** n >= _TINY[diagonal.dtype] and _EVEN * smallest >= matrix.abs().max().item()

    def is_misled(self, matrix: Tensor, differentiated: bool) -> Tensor:
        """For each matrix, whether uneven scales spoiled the pivots. No scaling changes the measures used here."""
        n = matrix.shape[-1]
        a, inverse = (widened(each).reshape(-1, n, n) for each in (matrix, self.transposed))
        is_even = _EVEN * self.diagonal.abs().amin(-1).reshape(-1) >= a.abs().amax(_MATRIX)
        residual = (matmul(a.transpose(1, 2), inverse) - torch.eye(n, dtype=a.dtype, device=a.device)).abs()
        bound = matmul(a.transpose(1, 2).abs(), inverse.abs()) * (_RESIDUAL * n * torch.finfo(matrix.dtype).eps)
        is_sound = residual - bound <= 0
        if differentiated:
            is_sound &= (a * inverse).abs() <= _MOST_GAIN
        return ~(is_even | is_sound.flatten(1).all(1))

    def has_underflowed(self) -> Tensor:
        """For each matrix, whether det lost digits because it, or a partial product of the pivots, was too small."""
        logs = widened(self.diagonal).abs().log().sum(-1).reshape(-1)
        error = (widened(self.det).abs().log().reshape(-1) - logs).abs()
        return ~(error <= 4 * self.diagonal.shape[-1] * torch.finfo(self.det.dtype).eps + _LOG_ROUNDING)


def cofactor_derivative(inverse: Inverse | None, matrix: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """The derivative of the cofactors of `matrix` along each of `directions` in turn. All have one shape."""
    n = matrix.shape[-1]
    if n == 1 and not directions:
        return torch.ones_like(matrix)
    if len(directions) >= n or matrix.numel() == 0:
        return torch.zeros_like(matrix)
    if len(directions) > 1:
        stacks = [direction.reshape(-1, n, n) for direction in directions]
        return _any_rank.cofactor_derivative(matrix.reshape(-1, n, n), stacks).reshape(matrix.shape)
    inverse = inverse or Inverse(*_private.factor_transpose(matrix))
    # The probe is finite where the inverse serves. It must not depend on the directions, which may be vectorized.
    result = probe = inverse.transposed * inverse.det
    if directions:
        result, guard = _first_derivative(result, inverse.transposed, directions[0])
        probe = probe + guard
    if cmath.isfinite(probe.sum().item()) and inverse.is_plainly_sound(matrix):
        return result
    is_finite = probe.isfinite().reshape(-1, n * n).all(1)
    failed = (~is_finite | inverse.has_underflowed() | inverse.is_misled(matrix, bool(directions))).nonzero()[:, 0]
    if failed.numel() == 0:
        return result
    matrices, *stacks = (tensor.reshape(-1, n, n).index_select(0, failed) for tensor in (matrix, *directions))
    mended = result.reshape(-1, n, n).index_copy(0, failed, _any_rank.cofactor_derivative(matrices, stacks))
    return mended.reshape(matrix.shape)


def _first_derivative(cofactors: Tensor, inverse: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """sum(C * E) B - C E^T B with B = A^-T, and for each matrix a number that is finite if this is accurate."""
    dtype = cofactors.dtype
    if cofactors.is_cuda or autocast_dtype("cpu") is not None:  # TF32 and autocast leave double precision alone
        cofactors, inverse, direction = map(widened, (cofactors, inverse, direction))
    product = matmul(cofactors, direction.transpose(-2, -1))
    trace = (cofactors * direction).sum(_MATRIX, keepdim=True)
    result = trace * inverse - matmul(product, inverse)
    # The two terms cancel where the inverse is nearly of rank one.
    unit = inverse / vector_norm(inverse, dim=_MATRIX, keepdim=True)
    concentration = vector_norm(matmul(unit.transpose(-2, -1).conj(), unit), dim=_MATRIX, keepdim=True)
    return result.to(dtype), concentration.reciprocal() / (concentration < _RANK_ONE)
