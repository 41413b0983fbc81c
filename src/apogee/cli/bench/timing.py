"""Clocks. All times are microseconds for one call."""

from __future__ import annotations

import statistics
import time

import torch

from apogee.cli.bench.job import Call

WARM_UPS, LOOPS, CALLS = 3, 5, 10


def _repeat(call: Call, times: int, device: torch.device) -> None:
    for _ in range(times):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_time(call: Call, device: torch.device) -> float:
    """The median of several loops, host work included."""
    calls = CALLS if device.type == "cuda" else 1
    _repeat(call, WARM_UPS, device)
    samples = []
    for _ in range(LOOPS):
        start = time.perf_counter()
        _repeat(call, calls, device)
        samples.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(samples)


def kernel_time(call: Call, device: torch.device) -> float:
    """The sum over all that the GPU ran. Launches are slower ever after in a process that has called this."""
    _repeat(call, WARM_UPS, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _repeat(call, CALLS, device)
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_gpu) / CALLS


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
    return 2 * source.numel() * source.element_size() / wall_time(lambda: target.copy_(source), device)
