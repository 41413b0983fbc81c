"""Finding and casting the tensors among a call's arguments. These run on every wrapped call: keep them lean."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from apogee._runtime.casts import switch
from apogee.amp._casts.compilers import is_lowering
from apogee.amp._state import _amp_state

_LABELS = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float"}
_HALF, _FLOAT = torch.float16, torch.float32
_HAS_IS_CPU = hasattr(Tensor, "is_cpu")
_SEQUENCES = (list, tuple)
_SPARSE = tuple(getattr(torch, name) for name in ("sparse_coo", "sparse_csr", "sparse_csc") if hasattr(torch, name))


def is_covered(tensor: Tensor) -> bool:
    # Making the `device` object takes longer than all the rest.
    place = "cuda" if tensor.is_cuda else "cpu" if _HAS_IS_CPU and tensor.is_cpu else tensor.device.type
    if place not in switch.device_types:
        return False
    kind = type(tensor)
    return kind is Tensor or kind is Parameter or not is_lowering(kind)


def holds(values: Iterable[Any], dtype: torch.dtype) -> bool:
    """Whether a tensor that casts apply to has this dtype."""
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype is dtype and is_covered(value):
                return True
        elif isinstance(value, _SEQUENCES) and holds(value, dtype):
            return True
    return False


def log_cast(source: torch.dtype, target: torch.dtype, name: str) -> None:
    if switch.verbose or _amp_state.verbosity == 2:
        print(f"{_LABELS[source]}->{_LABELS[target]} ({name})")


def cast_each(values: Iterable[Any], source: torch.dtype, target: torch.dtype, name: str) -> list[Any]:
    results = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype is source and is_covered(value):
                if switch.verbose or _amp_state.verbosity == 2:
                    log_cast(source, target, name)
                # These spare torch's parser the overloads of `to`.
                value = value.half() if target is _HALF else value.float() if target is _FLOAT else value.bfloat16()
        elif isinstance(value, _SEQUENCES) and holds(value, source):
            value = rebuilt(value, cast_each(value, source, target, name))
        results.append(value)
    return results


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def call_cast(function: Any, args: Any, kwargs: Any, source: torch.dtype, target: torch.dtype, name: str) -> Any:
    if not kwargs:
        return function(*cast_each(args, source, target, name))
    if kwargs.get("dtype") is source and target is _FLOAT:  # the caller asks for 16 bits
        return function(*args, **kwargs)
    out = kwargs.get("out")
    if out is not None:  # the caller has chosen the result's dtype
        if holds([out], source):
            source, target = target, source
        if target is not _FLOAT and not (holds([out], target) and holds(args, target)):
            return function(*args, **kwargs)
    keywords = dict(zip(kwargs, cast_each(kwargs.values(), source, target, name)))
    return function(*cast_each(args, source, target, name), **keywords)


def has_sparse(values: Iterable[Any]) -> bool:
    for value in values:  # noqa: SIM110 (a generator would take twice as long)
        if isinstance(value, Tensor) and value.layout in _SPARSE:
            return True
    return False
