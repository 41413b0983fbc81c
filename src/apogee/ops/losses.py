"""What the losses share: checks of logits and labels, and passes that find their own route."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apogee._runtime.tensors import FLOATS, is_on_host
from apogee._runtime.versions import HAS_CUSTOM_OPS
from apogee.ops import dispatch
from apogee.ops.routes import EAGER, PLAIN, route


def check_float(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.dtype not in FLOATS:
        raise RuntimeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}.")
    _check_place(name, tensor, shape, device)


def check_labels(name: str, labels: Tensor, logits: Tensor) -> None:
    if labels.dtype != torch.int64:
        raise RuntimeError(f"{name} must be int64, not {labels.dtype}.")
    _check_place(name, labels, logits.shape[:-1], logits.device)


def _check_place(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}.")
    if tensor.device != device:
        raise RuntimeError(f"{name} must be on {device} with the other arguments, not on {tensor.device}.")


def can_read(labels: Tensor) -> bool:
    """Whether looking at the values waits for no device and disturbs no recording."""
    return route(labels) == EAGER and is_on_host(labels)


def routed(name: str, schema: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of `apogee.portable`, run by its kernels where they serve. The schema lists its tensors first."""
    count = schema.split("->")[0].count("Tensor")

    def eager(*args: Any) -> Any:
        return dispatch.choose(function, *args[:count])(*args)

    if HAS_CUSTOM_OPS:
        torch.library.custom_op("apogee::" + name, eager, mutates_args=(), schema=schema).register_fake(shapes)

    def run(*args: Any) -> Any:
        chosen = route(*args[:count])
        return (eager if chosen == EAGER else function if chosen == PLAIN else getattr(torch.ops.apogee, name))(*args)

    return run
