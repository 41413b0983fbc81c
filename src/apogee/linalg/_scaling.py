"""Scaling by powers of two, which is exact. Magnitudes are held as their logarithms to base 2, so none overflows."""

from __future__ import annotations

import torch
from torch import Tensor

LOG_OF_ZERO = -(2.0**30)  # below any sum of true logarithms, and small enough to keep their digits when added
_ROUNDS = 4  # at each temperature


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def logs_of(values: Tensor) -> Tensor:
    return values.abs().log2().clamp(min=LOG_OF_ZERO)


def times_power_of_two(values: Tensor, exponents: Tensor) -> Tensor:
    exponents = exponents.clamp(-2046, 2046)
    half = (exponents / 2).floor()  # the whole power may overflow where the product does not
    return values * half.exp2() * (exponents - half).exp2()


def envelope(logs: Tensor) -> tuple[Tensor, Tensor]:
    """For a batch of matrices, the largest of each row, and then that of each column once the rows are level."""
    rows = logs.amax(2, keepdim=True).floor()
    levelled = (logs - rows).masked_fill(logs <= LOG_OF_ZERO, LOG_OF_ZERO)
    return rows, levelled.amax(1, keepdim=True).floor()


def evening(logs: Tensor) -> Tensor:
    """What to add to each row and column so that all their magnitudes sum to about 1 (Sinkhorn's scaling).

    Unlike `envelope`, this comes out the same however the rows and columns were scaled before. Sums of a high root
    of the magnitudes come first, since the plain iteration gains only a factor of about 2 in a round.
    """
    present = logs > LOG_OF_ZERO / 2
    shift = torch.zeros_like(logs)
    temperature = float(logs.masked_fill(~present, 0).abs().max())
    while temperature > 2:
        temperature /= 2
        for dim in (1, 2) * _ROUNDS:
            sums = ((logs + shift) / temperature).logsumexp(dim, keepdim=True) * temperature
            shift -= sums.masked_fill_(sums < LOG_OF_ZERO / 2, 0)
    return shift
