"""The checks that the transducer's joint and loss share."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apogee._ops.transducer.cells import fitting_offsets
from apogee._runtime.tensors import FLOATS

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check(name: str, tensor: Tensor, shape: Sequence[int | str], device: torch.device, integer: bool = False) -> None:
    """A string in `shape` names a dimension of any size."""
    if tensor.dtype not in (_INTEGERS if integer else FLOATS):
        raise RuntimeError(f"{name} must have {'an integer' if integer else 'a float'} dtype, not {tensor.dtype}.")
    fits = [isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, tensor.shape)]
    if tensor.dim() != len(shape) or not all(fits):
        raise RuntimeError(f"{name} must have shape ({', '.join(map(str, shape))}), not {tuple(tensor.shape)}.")
    if tensor.device != device:
        raise RuntimeError(f"{name} is on {tensor.device}, but must be on {device}.")


def check_range(name: str, values: Tensor, low: int, high: int) -> None:
    values = values.long()
    strays = values[(values < low) | (values > high)]
    if len(strays) > 0:
        raise RuntimeError(f"{name} holds {int(strays[0])}, which is outside the range from {low} to {high}.")


def check_offsets(counts: Tensor, offsets: Tensor, rows: int) -> None:
    if not fitting_offsets(counts, offsets, rows).all():
        raise RuntimeError(
            f"batch_offset must be the running total of each sample's cells, {counts.cumsum(0).tolist()}, "
            f"and stay within the {rows} packed rows; it is {offsets.tolist()}."
        )
