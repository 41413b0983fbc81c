"""Versions, devices, and the backend that each device gets."""

from __future__ import annotations

import platform
from typing import Iterator

import torch

import apogee
from apogee._runtime import backend, disk_cache
from apogee.cli.doctor.finding import BROKEN, NOTE, OK, Finding


def versions() -> dict[str, str | None]:
    return dict(
        apogee=apogee.__version__,
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        system=platform.platform(),
    )


def devices() -> list[torch.device]:
    """One GPU of each model, since starting CUDA takes memory on each; or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    first = {torch.cuda.get_device_name(index): index for index in reversed(range(count))}
    return [torch.device("cuda", index) for index in sorted(first.values())] or [torch.device("cpu")]


def toolchain_findings(devices: list[torch.device]) -> Iterator[Finding]:
    fault = disk_cache.fault()
    if fault is None:
        yield Finding("cache", OK, f"compiled kernels are kept in {disk_cache.folder()}")
    else:
        yield Finding("cache", NOTE, f"each run compiles its kernels anew, since {fault}")


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    major, minor = torch.cuda.get_device_capability(device)
    return f"{device} ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"


def choice(device: torch.device) -> tuple[str, str, str]:
    """The backend of a device, whether that is as it should be, and why."""
    requested = backend.requested()
    if requested == "portable":
        return "portable", OK, "APOGEE_BACKEND asks for it"
    found = backend.examine(device)
    if not isinstance(found, str):
        version, place = ".".join(map(str, found.compiler.version)), found.compiler.location
        return "kernels", OK, f"NVRTC {version} ({place}) compiles for {found.target}, and a trial kernel is right"
    reason, status = found, BROKEN if backend.is_nvidia(device) else NOTE
    if device.type == "cpu":
        has_gpu_code = torch.version.cuda or torch.version.hip
        reason, status = "torch sees no GPU" if has_gpu_code else "this torch was built without CUDA", OK
    if requested == "kernels":
        return "none", BROKEN, f"APOGEE_BACKEND=kernels forbids the portable path, so unset it: {reason}"
    return "portable", status, reason
