"""One tiny launch. Importing Triton proves nothing: its first launch builds a C module."""

import torch
import triton.language as tl

from apogee._runtime.streams import outside_capture
from apogee.kernels.launcher import Kernel


@Kernel
def probe_kernel(scratch_ptr):
    tl.store(scratch_ptr, 1)


def launch_probe(device: torch.device) -> None:
    with outside_capture(device):
        probe_kernel.launch(1, device, torch.empty(1, dtype=torch.int32, device=device), warps=1)
