"""Finding a layer's kernel."""

from __future__ import annotations

import functools
import importlib

from torch import Tensor

from apogee._runtime import backend
from apogee._runtime.tensors import is_plain
from apogee._runtime.versions import Function
from apogee.ops import triton_choice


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
    return kernel_twin(function) if triton_choice.serves(tensors[0].device) else function
