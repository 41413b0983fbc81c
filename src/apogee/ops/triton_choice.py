"""Whether the layers' Triton kernels can serve a device. They need more of the machine than the optimizers' do."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile

import torch

from apogee._runtime import backend
from apogee._runtime.versions import TORCH, major_minor


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def serves(device: torch.device) -> bool:
    choice = backend.requested()
    if choice == "portable":
        return False
    if device.type != "cuda":
        if choice == "kernels" and device.type == "cpu" and interpreting():
            return True
        backend.fall_back(f"the tensors are on {device}")
        return False
    reason = obstacle(device)
    if reason is not None:
        backend.fall_back(f"for the layers, {reason}", warn=backend.is_nvidia(device))
    return reason is None


def limitation(device: torch.device) -> str | None:
    """Why this GPU or this torch has no Triton kernels, however well the machine is set up; None if it has."""
    if torch.version.hip is not None:
        return "the kernels serve NVIDIA GPUs only"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"the kernels need an Ampere GPU (sm_80) or later, and {torch.cuda.get_device_name(device)} is older"
    if TORCH < (2, 7) or importlib.util.find_spec("triton") is None:
        return "the kernels need Triton 3.3 or later, which comes with the Linux CUDA builds of torch 2.7 and later"
    return None


@functools.lru_cache(maxsize=None)
def obstacle(device: torch.device) -> str | None:
    """Why they cannot run on this GPU, with the cure; None if they can."""
    # With a warm cache the trial launch needs no toolchain, but the next new kernel would, in mid-step.
    reason = limitation(device) or compiler_fault() or cache_fault()
    if reason is not None:
        return reason
    if interpreting():
        return "TRITON_INTERPRET is set; unset it"
    try:
        import triton

        if major_minor(triton.__version__) < (3, 3):
            return f"Triton {triton.__version__} is older than 3.3; reinstall torch to get its own Triton"
        from apogee.kernels.probe import launch_probe

        launch_probe(device)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # A broken toolchain fails in many ways; the caller reports each.
        return (
            f"a trial launch failed with {error!r}. Triton needs the version that came with torch, "
            "a C compiler that can link (set CC to choose one), and libcuda.so.1 in `ldconfig -p`"
        )
    return None


def compiler_fault() -> str | None:
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "there is no C compiler; install gcc or clang (apt install gcc), or set CC to one"
    if shutil.which(compiler) is None:
        return f"CC is {compiler!r}, which is not a program; set it to the path of a C compiler alone, or unset it"
    complaint = _preprocess(compiler, "stdlib.h")
    if complaint is not None:
        return f"the C compiler {compiler} does not work ({complaint}); install gcc and libc6-dev, or set CC to another"
    if _preprocess(compiler, "Python.h") is not None:
        package = f"python{sys.version_info[0]}.{sys.version_info[1]}-dev"
        return f"Python.h is not in {_include_folder()}; install Python's headers (apt install {package})"
    return None


def cache_fault() -> str | None:
    if os.environ.get("TRITON_CACHE_MANAGER"):  # then the cache need not be a folder
        return None
    home = os.environ.get("TRITON_HOME", os.path.expanduser("~"))
    cache = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    nearest = os.path.abspath(cache)
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    try:
        os.rmdir(tempfile.mkdtemp(dir=nearest))
    except OSError as error:
        return f"Triton's cache {cache} cannot be written ({error.strerror}); set TRITON_CACHE_DIR to a writable folder"
    return None


def _include_folder() -> str:
    # Debian's default scheme points at /usr/local, where the headers are not. Triton makes the same exception.
    scheme = "posix_prefix" if os.name == "posix" else "nt"
    return sysconfig.get_paths(scheme)["include"]


def _preprocess(compiler: str, header: str) -> str | None:
    """The compiler's complaint about a header. Asking it, not the disk, respects CPATH and wrappers."""
    try:
        result = subprocess.run(
            [compiler, "-E", f"-I{_include_folder()}", "-x", "c", "-"],
            input=f"#include <{header}>\n",
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        return str(error)
    if result.returncode == 0:
        return None
    return result.stderr.strip().partition("\n")[0] or f"exit status {result.returncode}"
