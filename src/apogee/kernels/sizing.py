"""Arithmetic for launch shapes. Triton's own helpers cost microseconds a call."""

import functools

import torch
import triton


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << (max(count, 1) - 1).bit_length()


@functools.lru_cache(maxsize=None)
def processors(device: torch.device) -> int:
    """How many multiprocessors there are to keep busy. The interpreter has one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def shared_memory(device: torch.device) -> int:
    """The bytes of it that one program can have. Off a GPU, an H100's."""
    if device.type != "cuda":
        return 227 * 1024
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
