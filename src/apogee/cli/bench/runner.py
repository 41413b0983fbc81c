"""Runs jobs, and collects their figures."""

from __future__ import annotations

import contextlib
import gc
import platform
import sys
from typing import Any, Sequence

import torch
from tqdm import tqdm

import apogee
from apogee.cli.bench import timing
from apogee.cli.bench.job import Job, Setup


def run(jobs: Sequence[Job], device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        bandwidth = timing.copy_bandwidth(device)
        work = [
            (
                {"job": job.name, "size": job.size, "contender": name, "floor_us": job.floor_bytes / bandwidth or None},
                setup,
            )
            for job in jobs
            for name, setup in job.contenders.items()
        ]
        # Every wall time comes before the profiler's first start, which slows launches for good.
        passes = [(profiled, *item) for profiled in ([False, True] if on_gpu else [False]) for item in work]
        for profiled, row, setup in tqdm(passes, leave=False, disable=None):
            if "error" not in row:
                row.update(_measure(setup, device, profiled))
            gc.collect(1)
    return {"machine": _machine(device, bandwidth), "rows": [row for row, _ in work]}


def _measure(setup: Setup, device: torch.device, profiled: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        call = setup()
        if profiled:
            return {"kernel_us": timing.kernel_time(call, device)}
        figures = {"kernel_us": None, "wall_us": timing.wall_time(call, device)}
        return {**figures, "extra_bytes": timing.extra_memory(call, device) if device.type == "cuda" else None}
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return {"error": "out of memory"}


def _machine(device: torch.device, bandwidth: float) -> dict[str, Any]:
    backend = apogee.backend(device)
    on_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "backend": backend,
        "copy_GB_per_s": round(bandwidth / 1e3),
        "apogee": apogee.__version__,
        "torch": str(torch.__version__),
        "triton": sys.modules["triton"].__version__ if backend == "triton" else None,
        "python": platform.python_version(),
    }
