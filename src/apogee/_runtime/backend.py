"""The choice between the kernels and the portable path. It is made before anything is written."""

from __future__ import annotations

import os
import warnings

import torch

from apogee._runtime import driver, nvrtc
from apogee._runtime.errors import DriverError, Unavailable
from apogee._runtime.gpu import Gpu

_CHOICES = ("auto", "portable", "kernels")
_STORED_NAME = b"APOGEE_BACKEND" if os.supports_bytes_environ else "APOGEE_BACKEND"
_PASSING_ERRORS = (2, 900)  # out of memory, and in a capture: neither says that the kernels cannot work
_warned: set[str] = set()
_gpus: dict[torch.device, Gpu | str] = {}  # or why the device has no kernels


def requested() -> str:
    # Every op asks, and `os.environ.get` raises and catches two exceptions when the variable is unset.
    stored = getattr(os.environ, "_data", None)
    if stored is not None and _STORED_NAME not in stored:
        return "auto"
    choice = os.environ.get("APOGEE_BACKEND") or "auto"
    if choice not in _CHOICES:
        raise ValueError(f"APOGEE_BACKEND is {choice!r}; it must be one of {', '.join(_CHOICES)}.")
    return choice


def backend(device: torch.device | str | int) -> str:
    """Name the path that ordinary tensors on `device` take: "kernels" or "portable".

    The portable path is made of torch's own operators. It serves every device but NVIDIA's GPUs, a GPU whose kernels
    cannot run, and all devices under `APOGEE_BACKEND=portable`. The first call for a GPU runs a trial kernel.

    Example:
        >>> backend("cpu")
        'portable'
    """
    resolved = torch.device(device)
    if resolved.type == "cuda" and resolved.index is None:
        resolved = torch.device("cuda", torch.cuda.current_device())
    return "portable" if gpu_for(resolved) is None else "kernels"


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def gpu_for(device: torch.device) -> Gpu | None:
    """What runs kernels on `device`, or None for the portable path."""
    if requested() == "portable":
        return None
    found = examine(device)
    if isinstance(found, Gpu):
        return found
    fall_back(found, warn=is_nvidia(device))
    return None


def examine(device: torch.device) -> Gpu | str:
    """The device's kernels, or else why it has none, with the cure."""
    if device not in _gpus:
        _gpus[device] = _open(device)
    return _gpus[device]


def _open(device: torch.device) -> Gpu | str:
    if not is_nvidia(device):
        return "the kernels serve NVIDIA GPUs only" if device.type == "cuda" else f"the tensors are on {device}"
    try:
        compiler = nvrtc.find()
        return Gpu(driver.context(device.index), compiler)
    except Unavailable as error:
        return str(error)
    except (nvrtc.CompileError, DriverError) as error:
        if isinstance(error, DriverError) and error.code in _PASSING_ERRORS:
            raise
        return f"a trial kernel failed ({error}); update the NVIDIA driver, or reinstall torch with its dependencies"


def fall_back(reason: str, warn: bool = False) -> None:
    """Announce a use of the portable path, which is an error when the kernels were demanded."""
    if requested() == "kernels":
        raise RuntimeError(f"APOGEE_BACKEND=kernels, but no kernel can serve this call: {reason}.")
    if warn and reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"Apogee uses its portable path on this GPU, which is slower: {reason}. "
            "APOGEE_BACKEND=portable silences this warning.",
            RuntimeWarning,
            stacklevel=3,
        )
