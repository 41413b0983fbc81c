"""What a tensor's memory looks like, and which precision its arithmetic gets."""

from __future__ import annotations

import functools
from typing import Iterable, Union

import torch
from torch import Tensor

from apogee._runtime import versions

Scalar = Union[float, Tensor]  # a tensor has one element, and is read on its device

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)

_HOST = "cpu"
_overrides_operators = functools.lru_cache(maxsize=64)(versions.overrides_operators)


def compute_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Arithmetic and sums are float32, unless an operand is wider."""
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def width_of(dtype: torch.dtype) -> int:
    """Bytes for each element of a real dtype."""
    return 1 if dtype is torch.bool else (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).bits // 8


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply the bytes at `data_ptr()`, on a CPU or a CUDA device."""
    return (
        not _overrides_operators(type(tensor))
        and tensor.layout is torch.strided
        and (tensor.is_cuda or tensor.device.type == "cpu")
        and versions.has_storage(tensor)
        and not (tensor.is_neg() or tensor.is_conj())
        # Functional tensors, autograd's zeros and freed storages all report address 0.
        and (tensor.data_ptr() != 0 or tensor.numel() == 0)
    )


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading the tensor's value is possible and waits for nothing."""
    return tensor.device.type == _HOST and is_plain(tensor)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type == "cuda")


def first_element(tensor: Tensor) -> Tensor:
    return tensor[(0,) * tensor.dim()]


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, from the outermost in memory to the innermost."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the dimensions."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def is_expanded(tensor: Tensor) -> bool:
    """Whether several elements share one address, so that the tensor cannot be written."""
    return tensor.numel() > 0 and any(size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride()))


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape hold each index at the same offset. Strides of size-1 dimensions are noise."""
    strides = zip(first.shape, first.stride(), second.stride())
    return first.numel() == 0 or all(size == 1 or mine == theirs for size, mine, theirs in strides)


def widest(tensor: Tensor) -> Tensor:
    """`tensor` in float64, on the devices that have it."""
    return tensor.float() if tensor.device.type == "mps" else tensor.double()
