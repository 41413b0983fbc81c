"""Whether the casts of amp's O1 apply now, and to which tensors."""

from __future__ import annotations

import threading

import torch
from torch import Tensor


class Switch:
    on = False
    device_types: tuple[str, ...] = ()
    half = torch.float16
    allow_banned = False
    verbose = False


class Thread(threading.local):
    def __init__(self) -> None:
        self.suspended = False  # torch.compile would take a class attribute for every thread's value


switch = Switch()
thread = Thread()


def widened(tensor: Tensor) -> Tensor:
    """For a function of ours that has no 16-bit form: float32 in place of what O1 has narrowed."""
    applies = switch.on and not thread.suspended and isinstance(tensor, Tensor) and tensor.dtype is switch.half
    return tensor.float() if applies and tensor.device.type in switch.device_types else tensor
