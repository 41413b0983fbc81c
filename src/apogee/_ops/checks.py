"""Checks of arguments that many ops share."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import FLOATS


def check_float(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if tensor.dtype not in FLOATS:
        raise RuntimeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}.")
    _check_place(name, tensor, shape, device)


def check_labels(name: str, labels: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if labels.dtype != torch.int64:
        raise RuntimeError(f"{name} must be int64, not {labels.dtype}.")
    _check_place(name, labels, shape, device)


def _check_place(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if tensor.shape != tuple(shape):
        raise RuntimeError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}.")
    if tensor.device != device:
        raise RuntimeError(f"{name} must be on {device} with the other arguments, not on {tensor.device}.")
