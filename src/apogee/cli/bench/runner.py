"""Runs jobs, and collects their figures."""

from __future__ import annotations

import contextlib
import gc
import platform
import sys
from typing import Any, Dict, Iterator, Sequence

import torch
from tqdm import tqdm

import apogee
from apogee.cli.bench import timing
from apogee.cli.bench.job import Call, Job

Row = Dict[str, Any]
_ROOMY_FLOOR = 2**33  # the contenders of a job that moves more bytes are not held in memory together


def run(jobs: Sequence[Job], device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        bandwidth = timing.copy_bandwidth(device)
        table = [
            [
                dict(
                    job=job.name,
                    size=job.size,
                    contender=name,
                    floor_us=job.floor_bytes / bandwidth or None,
                    kernel_us=None,
                )
                for name in job.contenders
            ]
            for job in jobs
        ]
        work = []
        for job, rows in zip(jobs, table):
            teams = [rows] if job.floor_bytes < _ROOMY_FLOOR and not job.alone else [[row] for row in rows]
            work += [(_time_together, job, team) for team in teams]
        # Every wall time comes before the profiler's first start, which slows launches for good.
        work += [(_profile, job, rows) for job, rows in zip(jobs, table) if on_gpu and not job.whole_step]
        for measure, job, rows in tqdm(work, leave=False, disable=None):
            if "torch._dynamo" in sys.modules:
                torch._dynamo.reset()  # or it would give up after a few shapes
            measure(job, rows, device)
            if job.whole_step:
                apogee.amp.deinitialize()
            gc.collect(2 if job.whole_step else 1)
    return {"machine": _machine(device, bandwidth), "rows": [row for rows in table for row in rows]}


@contextlib.contextmanager
def _noting_lack_of_memory(*rows: Row) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        for row in rows:
            row["error"] = "out of memory"


def _set_up(job: Job, row: Row) -> Call:
    torch.manual_seed(0)
    return job.contenders[row["contender"]]()


def _time_together(job: Job, rows: Sequence[Row], device: torch.device) -> None:
    on_gpu, ready, calls = device.type == "cuda", [], []
    for row in rows:
        with _noting_lack_of_memory(row):
            before = timing.held_memory(device) if on_gpu and job.whole_step else None
            call = _set_up(job, row)
            if before is not None:
                row["peak_bytes"] = timing.peak_memory(call, device) - before
            call()
            ready.append(row)
            calls.append(call)
    with _noting_lack_of_memory(*ready):
        for row, call, wall in zip(ready, calls, timing.wall_times(calls, device, job.calls)):
            row.update(
                wall_us=wall, extra_bytes=timing.extra_memory(call, device) if on_gpu and not job.whole_step else None
            )


def _profile(job: Job, rows: Sequence[Row], device: torch.device) -> None:
    for row in rows:
        if "error" not in row:
            with _noting_lack_of_memory(row):
                row["kernel_us"] = timing.kernel_time(_set_up(job, row), device, job.calls)


def _machine(device: torch.device, bandwidth: float) -> dict[str, Any]:
    backend = apogee.backend(device)
    on_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "backend": backend,
        "copy_GB_per_s": round(bandwidth / 1e3),
        "apogee": apogee.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
