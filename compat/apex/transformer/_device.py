"""The device on which this package creates tensors, and its autocast."""

from __future__ import annotations

from typing import Any, ContextManager

import torch
import torch.distributed as dist

from apogee._runtime.versions import without_autocast


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def device_for(model: torch.nn.Module) -> torch.device:
    """The current device, except for a model on the CPU in a world that gloo serves."""
    first = next(model.parameters(), None)
    on_cpu = first is not None and first.device.type == "cpu"
    return (
        torch.device("cpu") if on_cpu and dist.is_initialized() and dist.get_backend() == "gloo" else current_device()
    )


def autocast(device_type: str, dtype: torch.dtype | None) -> ContextManager[Any]:
    """Autocast to `dtype`, or for None not at all."""
    return without_autocast(device_type) if dtype is None else torch.autocast(device_type, dtype=dtype)
