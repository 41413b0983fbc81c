"""Torch's current stream, and CUDA-graph capture on it."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Callable, Iterator

import torch

from apogee._runtime import driver, versions


def stream_handle(device: torch.device) -> int:
    """The current stream of `device`, where possible without the cost of building a `torch.cuda.Stream`."""
    if device.type != "cuda":
        return 0
    if versions.TORCH >= (1, 13):
        return torch._C._cuda_getCurrentRawStream(device.index)
    return torch.cuda.current_stream(device).cuda_stream


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph."""
    stream = stream_handle(device)
    if stream == 0:  # the default stream cannot be captured
        return False
    if versions.TORCH < (1, 12):  # torch cannot tell, and has no graphs on ROCm
        return torch.version.hip is None and driver.context(device.index).is_capturing(stream)
    if device.index == versions.current_gpu():
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(device):
        return torch._C._cuda_isCurrentStreamCapturing()


def read_later(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A call that gives `values` on the host. It waits for the work that is queued by now, and for none after it."""
    if not values.is_cuda:
        return values.cpu
    copy = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
    arrival = torch.cuda.current_stream(values.device).record_event()

    def read() -> torch.Tensor:
        arrival.synchronize()
        return copy

    return read


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Run the block now, and leave it out of the graph that is being captured, if there is one.

    The default stream never takes part in a capture. CUDA forbids waiting for it meanwhile, unless the thread
    is in relaxed mode, which torch has no switch for.
    """
    if not is_capturing(device):
        yield
        return
    if torch.version.hip is None:
        exchange = driver.library().cuThreadExchangeStreamCaptureMode
    else:  # through torch's own library, which links to the right one
        exchange = ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    with driver.relaxed_capture(exchange):
        stream = torch.cuda.default_stream(device)
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
