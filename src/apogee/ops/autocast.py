"""Casting an op's arguments as autocast would."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, MutableMapping

import torch
from torch import Tensor

from apogee.runtime.versions import autocast_dtype


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to the tensors inside lists, tuples and mappings, which keep their types."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = {key: map_tensors(function, item) for key, item in value.items()}
        changed = {key: item for key, item in mapped.items() if item is not value[key]}
        if not changed:
            return value
        if not isinstance(value, MutableMapping):
            return type(value)(mapped)  # type: ignore[call-arg]
        result = copy.copy(value)
        for key, item in changed.items():
            result[key] = item
        return result
    return value


def cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Under CUDA autocast, cast the floating CUDA tensors other than float64 to its dtype."""
    dtype = autocast_dtype("cuda")
    if dtype is None:
        return args

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_cuda and tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype) if eligible else tensor

    return map_tensors(cast, args)
