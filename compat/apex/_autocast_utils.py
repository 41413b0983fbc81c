from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, MutableMapping

import torch
from torch import Tensor

from apogee._runtime.versions import autocast_dtype

__all__ = ["_cast_if_autocast_enabled"]


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to all that is inside lists, tuples and mappings, which keep their types."""
    if isinstance(value, (list, tuple)):
        items = [_map_leaves(function, item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = {key: _map_leaves(function, item) for key, item in value.items()}
        changed = {key: item for key, item in mapped.items() if item is not value[key]}
        if not changed:
            return value
        if not isinstance(value, MutableMapping):
            return type(value)(mapped)  # type: ignore[call-arg]
        result = copy.copy(value)
        for key, item in changed.items():
            result[key] = item
        return result
    return function(value)


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Under CUDA autocast, cast the floating CUDA tensors other than float64 to its dtype."""
    dtype = autocast_dtype("cuda")
    if dtype is None:
        return args

    def cast(leaf: Any) -> Any:
        eligible = isinstance(leaf, Tensor) and leaf.is_cuda and leaf.is_floating_point()
        return leaf.to(dtype) if eligible and leaf.dtype is not torch.float64 else leaf

    return _map_leaves(cast, args)


def _get_autocast_dtypes() -> list[torch.dtype]:
    lacks_bfloat16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported()
    return [torch.half] if lacks_bfloat16 else [torch.half, torch.bfloat16]


def _get_current_dtype(dtype: torch.dtype | None = None) -> torch.dtype:
    return autocast_dtype("cuda") or dtype or torch.float
