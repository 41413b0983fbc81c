"""Apex's extension for packing tensors into one buffer."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' elements in one vector, each tensor in row-major order."""
    return _flatten_dense_tensors(list(tensors))


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `flat` with the shapes of `tensors`."""
    return list(_unflatten_dense_tensors(flat, list(tensors)))
