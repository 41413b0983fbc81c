"""Finding an op's kernel, and bringing scalar arguments to the device that needs them."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from apogee.portable.rows import is_on_host
from apogee.runtime import backend
from apogee.runtime.rules import Scalar
from apogee.runtime.tensors import is_plain, widest
from apogee.runtime.versions import Function


@functools.lru_cache(maxsize=None)
def kernel_twin(function: Function) -> Function:
    """The function of `apogee.kernels` that has the same module name and name as this one of `apogee.portable`."""
    module = importlib.import_module(function.__module__.replace(".portable.", ".kernels."))
    return getattr(module, function.__name__)


def choose(function: Function, *tensors: Tensor) -> Function:
    """A portable function or its twin, whichever serves `tensors`, which share a device."""
    if not all(map(is_plain, tensors)):
        backend.fall_back("an argument is not an ordinary dense tensor")
        return function
    return kernel_twin(function) if backend.uses_kernels(tensors[0].device) else function


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type == "cuda")


def scalar_for(value: Any, device: torch.device, kernel: bool) -> Scalar:
    """A number or a one-element tensor as a Python float, or as a tensor on `device` if reading it would wait."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise RuntimeError(f"Expected a number or a tensor of one element, not one of shape {tuple(value.shape)}.")
    if kernel and value.device == device:
        return value
    value = value if is_on_host(value) else to_device(value, device)
    if is_on_host(value):
        return float(value.detach())
    value = value.detach().reshape(())
    return value if kernel else widest(value)  # as precise as the Python float that it stands for
