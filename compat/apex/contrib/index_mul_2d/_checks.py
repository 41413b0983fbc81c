"""Checks of the arguments of index_mul_2d."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._runtime.tensors import FLOATS


def check_arguments(in1: Tensor, in2: Tensor, idx1: Tensor, length_error: type[Exception] = RuntimeError) -> None:
    for name, tensor, rank in (("in1", in1, 2), ("in2", in2, 2), ("idx1", idx1, 1)):
        if tensor.dim() != rank or tensor.device != in1.device:
            raise RuntimeError(f"{name} must be {rank}-D and on {in1.device}, not {tensor.dim()}-D on {tensor.device}.")
    if idx1.shape[0] != in2.shape[0]:
        raise length_error(f"idx1 has {idx1.shape[0]} indices, but in2 has {in2.shape[0]} rows.")
    if in1.dtype not in FLOATS or in2.dtype != in1.dtype:
        raise RuntimeError(f"in1 and in2 must share a float dtype, not be {in1.dtype} and {in2.dtype}.")
    if in2.shape[1] != in1.shape[1]:
        raise RuntimeError(f"in2 has {in2.shape[1]} columns, but in1 has {in1.shape[1]}.")
    if idx1.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"idx1 must be int64 or int32, not {idx1.dtype}.")


def check_like(model: Tensor, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != model.shape or tensor.dtype != model.dtype or tensor.device != model.device:
            raise RuntimeError(
                f"{name} must be {tuple(model.shape)}, {model.dtype}, on {model.device}, "
                f"not {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}."
            )
