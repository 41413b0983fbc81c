"""What this machine and this torch can do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from apogee._runtime import versions

# No old torch runs on a recent GPU, but our code can take its branches there.
TORCH = versions.TORCH = versions.major_minor(os.environ.get("PRETEND_TORCH", torch.__version__))

ROOT = Path(__file__).resolve().parents[2]
HAS_GPU = torch.cuda.is_available()
HAS_KERNELS = HAS_GPU and torch.version.hip is None
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


def needs_torch(*version):
    return pytest.mark.skipif(version > TORCH, reason=f"needs torch {'.'.join(map(str, version))}")


needs_fsdp = pytest.mark.skipif(TORCH < (2, 9), reason="FSDP2 cannot average over gloo")  # 2.7 and 2.8 sum instead
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has dropped TorchScript")
needs_torchrun = pytest.mark.skipif(
    versions.TORCH == (1, 11) and sys.version_info >= (3, 10), reason="this torchrun crashes on any script"
)
needs_half_on_this_device = pytest.mark.skipif(
    not HAS_GPU and TORCH < (2, 3), reason="this torch cannot run a float16 model on a CPU"
)


def run_python(*args, **variables):
    """Run Python in a process of its own, free of the settings that the tests made."""
    environment = {k: v for k, v in os.environ.items() if k != "APOGEE_BACKEND"}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, env={**environment, **variables}, capture_output=True, encoding="utf-8", timeout=1200
    )


def grad_scaler(device, **options):
    if TORCH >= (2, 3):
        return torch.amp.GradScaler(device.type, **options)
    if device.type != "cuda":
        pytest.skip("GradScaler serves CPUs from torch 2.3")
    return torch.cuda.amp.GradScaler(**options)


# For code that is all torch's operators, and so has no backends to tell apart.
DEVICES = pytest.mark.parametrize("place", ["cpu", *["cuda"] * HAS_GPU])
