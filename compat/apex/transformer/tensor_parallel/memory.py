"""Buffers that hand out consecutive parts of one allocation."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.transformer._device import current_device
from apex.transformer._printing import print_rank_0

_MEM_BUFFS: dict[str, MemoryBuffer] = {}


class MemoryBuffer:
    def __init__(self, name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> None:
        self.name, self.numel, self.dtype, self.track_usage = name, numel, dtype, track_usage
        self.data = torch.empty(numel, dtype=dtype, device=current_device())
        self._used = self._reads = self._used_at_reads = 0

    def reset(self) -> None:
        self._used = 0

    def is_in_use(self) -> bool:
        return self._used > 0

    def numel_in_use(self) -> int:
        return self._used

    def add(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to the next free place, and return that."""
        free = self.numel - self._used
        if tensor.dtype != self.dtype or tensor.numel() > free:
            raise AssertionError(
                f"Buffer {self.name!r} has room for {free} of {self.dtype}, not {tensor.numel()} of {tensor.dtype}."
            )
        place = self.data.narrow(0, self._used, tensor.numel()).view(tensor.shape)
        self._used += tensor.numel()
        return place.copy_(tensor)

    def get_data(self) -> Tensor:
        self._reads += 1
        self._used_at_reads += self._used
        return self.data[: self._used]

    def print_average_usage(self) -> None:
        if not self.track_usage:
            raise AssertionError(f"Buffer {self.name!r} was made without track_usage.")
        print_rank_0(f"Buffer {self.name} was {self._used_at_reads / max(self._reads * self.numel, 1):.2%} full.")


def allocate_mem_buff(name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> MemoryBuffer:
    if name in _MEM_BUFFS:
        raise AssertionError(f"There is already a buffer {name!r}.")
    _MEM_BUFFS[name] = MemoryBuffer(name, numel, dtype, track_usage)
    return _MEM_BUFFS[name]


def get_mem_buff(name: str) -> MemoryBuffer:
    return _MEM_BUFFS[name]


class RingMemBuffer:
    def __init__(self, name: str, num_buffers: int, numel: int, dtype: torch.dtype, track_usage: bool) -> None:
        self.num_buffers, self._next = num_buffers, 0
        self.buffers = [allocate_mem_buff(f"{name} {i}", numel, dtype, track_usage) for i in range(num_buffers)]

    def get_next_buffer(self) -> MemoryBuffer:
        buffer = self.buffers[self._next]
        if buffer.is_in_use():
            raise AssertionError(f"Buffer {buffer.name!r} is still in use. Reset it first.")
        self._next = (self._next + 1) % self.num_buffers
        return buffer
