"""Clocks. All times are microseconds for one call."""

from __future__ import annotations

import gc
import statistics
import time
from typing import Sequence

import torch

from apogee.cli.bench.job import Call

WARM_UPS, LOOPS, CALLS = 3, 5, 10


def _repeat(call: Call, times: int, device: torch.device) -> None:
    for _ in range(times):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_times(calls: Sequence[Call], device: torch.device, count: int = CALLS) -> list[float]:
    """For each call the median of several loops, host work included. They take turns, as the host's speed drifts."""
    count = count if device.type == "cuda" else 1
    samples: list[list[float]] = [[] for _ in calls]
    for loop in range(LOOPS):
        for call, times in zip(calls, samples):
            _repeat(call, int(len(calls) > 1) if loop else WARM_UPS, device)
            start = time.perf_counter()
            _repeat(call, count, device)
            times.append((time.perf_counter() - start) / count * 1e6)
    return list(map(statistics.median, samples))


def kernel_time(call: Call, device: torch.device, count: int = CALLS) -> float:
    """The sum over all that the GPU ran. Launches are slower ever after in a process that has called this."""
    _repeat(call, WARM_UPS, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _repeat(call, count, device)
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_gpu) / count


def held_memory(device: torch.device) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_allocated(device)


def peak_memory(call: Call, device: torch.device) -> int:
    """The most bytes that were allocated since `held_memory`. The second step is the first to meet all its state."""
    _repeat(call, 2, device)
    return torch.cuda.max_memory_allocated(device)


def extra_memory(call: Call, device: torch.device) -> int:
    """The most bytes that a warmed-up call holds beyond what was allocated before it."""
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus written in a microsecond by a copy far larger than the caches."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.numel() * source.element_size() / wall_times([lambda: target.copy_(source)], device)[0]
