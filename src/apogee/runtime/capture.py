"""Doing set-up work for real while a CUDA graph is being recorded."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from typing import Iterator

import torch

from apogee.runtime.versions import is_capturing

_RELAXED_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Run the block now, and leave it out of the graph that is being captured, if there is one.

    The default stream never takes part in a capture. CUDA forbids waiting for it meanwhile, unless the thread
    is in relaxed mode, which torch has no switch for.
    """
    if not is_capturing(device):
        yield
        return
    mode = ctypes.c_int(_RELAXED_MODE)
    _exchange_capture_mode(mode)
    try:
        stream = torch.cuda.default_stream(device)
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
    finally:
        _exchange_capture_mode(mode)


def _exchange_capture_mode(mode: ctypes.c_int) -> None:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    status = driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    if status != 0:
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode failed with CUDA error {status}.")
