"""Versions, devices, and the backend that each device gets."""

from __future__ import annotations

import importlib.util
import platform
from typing import Iterator

import torch

import apogee
from apogee.cli.doctor.finding import BROKEN, NOTE, OK, Finding
from apogee.runtime import backend, toolchain


def versions() -> dict[str, str | None]:
    return dict(
        apogee=apogee.__version__,
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        triton=_triton_version(),
        system=platform.platform(),
    )


def _triton_version() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        return importlib.import_module("triton").__version__
    except Exception as error:
        return f"unusable ({error!r})"


def devices() -> list[torch.device]:
    """One GPU of each model, since starting CUDA takes memory on each; or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    first = {torch.cuda.get_device_name(index): index for index in reversed(range(count))}
    return [torch.device("cuda", index) for index in sorted(first.values())] or [torch.device("cpu")]


def toolchain_findings(devices: list[torch.device]) -> Iterator[Finding]:
    capable = any(device.type == "cuda" and backend.limitation(device) is None for device in devices)
    needed = capable and backend.requested() != "portable"
    for subject, fault, healthy in (
        ("compiler", toolchain.compiler_fault(), "a C compiler runs, and finds Python.h"),
        ("cache", toolchain.cache_fault(), "Triton's cache can be written"),
    ):
        if fault is None:
            yield Finding(subject, OK, healthy)
        else:
            yield (
                Finding(subject, BROKEN, fault) if needed else Finding(subject, NOTE, f"for kernels on a GPU, {fault}")
            )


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
    if device.type == "cpu":
        if requested == "triton" and backend.interpreting():
            return "triton", OK, "APOGEE_BACKEND and TRITON_INTERPRET ask for Triton's interpreter"
        has_gpu_code = torch.version.cuda or torch.version.hip
        reason, status = "torch sees no GPU" if has_gpu_code else "this torch was built without CUDA", OK
    else:
        obstacle = backend.obstacle(device)
        if obstacle is None:
            return "triton", OK, "a trial launch succeeded"
        reason, status = obstacle, NOTE if backend.limitation(device) else BROKEN
    if requested == "triton":
        return "none", BROKEN, f"APOGEE_BACKEND=triton forbids the portable path, so unset it: {reason}"
    return "portable", status, reason
