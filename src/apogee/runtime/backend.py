"""The choice between Triton kernels and the portable path. It is made before anything is written."""

from __future__ import annotations

import functools
import importlib.util
import os
import warnings

import torch

from apogee.runtime import toolchain
from apogee.runtime.versions import TORCH, major_minor

_CHOICES = ("auto", "portable", "triton")
_warned: set[str] = set()
_STORED_NAME = b"APOGEE_BACKEND" if os.supports_bytes_environ else "APOGEE_BACKEND"


def requested() -> str:
    # Every op asks, and `os.environ.get` raises and catches two exceptions when the variable is unset.
    stored = getattr(os.environ, "_data", None)
    if stored is not None and _STORED_NAME not in stored:
        return "auto"
    choice = os.environ.get("APOGEE_BACKEND") or "auto"
    if choice not in _CHOICES:
        raise ValueError(f"APOGEE_BACKEND is {choice!r}; it must be one of {', '.join(_CHOICES)}.")
    return choice


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def backend(device: torch.device | str | int) -> str:
    """Name the path that ordinary tensors on `device` take: "triton" or "portable"."""
    resolved = torch.device(device)
    if resolved.type == "cuda" and resolved.index is None:
        resolved = torch.device("cuda", torch.cuda.current_device())
    return "triton" if uses_kernels(resolved) else "portable"


def uses_kernels(device: torch.device) -> bool:
    choice = requested()
    if choice == "portable":
        return False
    if device.type != "cuda":
        if choice == "triton" and device.type == "cpu" and interpreting():
            return True
        fall_back(f"the tensors are on {device}")
        return False
    reason = obstacle(device)
    if reason is None:
        return True
    fall_back(reason)
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"Apogee uses its portable path on this GPU, which is slower: {reason}. "
            "APOGEE_BACKEND=portable silences this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


def fall_back(reason: str) -> None:
    """Announce a use of the portable path, which is an error when the kernels were demanded."""
    if requested() == "triton":
        raise RuntimeError(f"APOGEE_BACKEND=triton, but no kernel can serve this call: {reason}.")


def limitation(device: torch.device) -> str | None:
    """Why this GPU or this torch has no kernels, however well the machine is set up; None if it has."""
    if torch.version.hip is not None:
        return "the kernels serve NVIDIA GPUs only"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"the kernels need an Ampere GPU (sm_80) or later, and {torch.cuda.get_device_name(device)} is older"
    if TORCH < (2, 7) or importlib.util.find_spec("triton") is None:
        return "the kernels need Triton 3.3 or later, which comes with the Linux CUDA builds of torch 2.7 and later"
    return None


@functools.lru_cache(maxsize=None)
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this GPU, with the cure; None if they can."""
    # With a warm cache the trial launch needs no toolchain, but the next new kernel would, in mid-step.
    reason = limitation(device) or toolchain.compiler_fault() or toolchain.cache_fault()
    if reason is not None:
        return reason
    if interpreting():
        return "TRITON_INTERPRET is set; unset it"
    try:
        import triton

        if major_minor(triton.__version__) < (3, 3):
            return f"Triton {triton.__version__} is older than 3.3; reinstall torch to get its own Triton"
        from apogee.runtime.probe import launch_probe

        launch_probe(device)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # A broken toolchain fails in many ways; the caller reports each.
        return (
            f"a trial launch failed with {error!r}. Triton needs the version that came with torch, "
            "a C compiler that can link (set CC to choose one), and libcuda.so.1 in `ldconfig -p`"
        )
    return None
