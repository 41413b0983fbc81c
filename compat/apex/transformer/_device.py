"""The device on which this package creates tensors, and its autocast."""

from __future__ import annotations

import torch


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def autocast(device_type: str, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast to `dtype`, or for None not at all."""
    return torch.autocast(device_type, enabled=False) if dtype is None else torch.autocast(device_type, dtype=dtype)
