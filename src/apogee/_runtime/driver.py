"""The CUDA driver, through ctypes. Nothing here runs before torch has started CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, Iterator, Sequence

from apogee._runtime.errors import DriverError, Unavailable

MULTIPROCESSORS, MAJOR, MINOR = 16, 75, 76  # device attributes
_RELAXED_CAPTURE = 2
_REFUSED_IN_CAPTURE = 900
_HANDLE = POINTER(c_void_p)
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxGetCurrent": [_HANDLE],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuModuleLoadData": [_HANDLE, c_char_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuModuleGetGlobal_v2": [_HANDLE, POINTER(c_size_t), c_void_p, c_char_p],
    "cuMemcpyDtoH_v2": [c_void_p, c_void_p, c_size_t],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
}


@functools.lru_cache(maxsize=None)
def library() -> Any:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        loaded = ctypes.CDLL(name)
    except OSError as error:
        raise Unavailable(f"{name} does not load ({error}); put the NVIDIA driver on the library path") from error
    for function, argtypes in _SIGNATURES.items():
        getattr(loaded, function).argtypes = argtypes
    return loaded


def _check(cuda: Any, status: int, action: str) -> None:
    if status == 0:
        return
    name = c_char_p()
    cuda.cuGetErrorName(status, byref(name))
    cure = " Run one step before capturing a CUDA graph." if status == _REFUSED_IN_CAPTURE else ""
    raise DriverError(f"{action} failed with {(name.value or b'an unknown error').decode()} ({status}).{cure}", status)


@contextlib.contextmanager
def relaxed_capture(exchange: Any) -> Iterator[None]:
    """Let this thread do what a graph's capture forbids. `exchange` is CUDA's function for that, or ROCm's."""
    mode = c_int(_RELAXED_CAPTURE)
    if exchange(byref(mode)) != 0:
        raise DriverError("The driver refused to relax the capture mode. Run one step before capturing a CUDA graph.")
    try:
        yield
    finally:
        exchange(byref(mode))


class Context:
    """One device's primary context, which is torch's too. Each method leaves the thread's current one as it was."""

    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda = cuda
        self._device, handle = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(handle), self._device)
        self._handle = handle.value

    def _call(self, function: str, *args: Any) -> None:
        _check(self._cuda, getattr(self._cuda, function)(*args), function)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def relaxed(self) -> contextlib.AbstractContextManager[None]:
        return relaxed_capture(self._cuda.cuThreadExchangeStreamCaptureMode)

    def attribute(self, code: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), code, self._device)
        return value.value

    def load(self, image: bytes, names: Sequence[str]) -> tuple[c_void_p, list[c_void_p]]:
        """A module and its kernels. It is never unloaded, since graphs may point into it."""
        module, functions = c_void_p(), [c_void_p() for _ in names]
        with self._current(), self.relaxed():
            _check(self._cuda, self._cuda.cuModuleLoadData(byref(module), image), f"Loading the kernel {names[0]}")
            for function, name in zip(functions, names):
                self._call("cuModuleGetFunction", byref(function), module, name.encode())
        return module, functions

    def launch(self, function: c_void_p, name: str, blocks: int, threads: int, stream: int, arguments: bytes) -> None:
        """Queue a kernel, whose one parameter is the struct with these bytes."""
        cuda, current = self._cuda, c_void_p()
        call = (function, blocks, 1, 1, threads, 1, 1, 0, stream, byref(c_char_p(arguments)), None)
        cuda.cuCtxGetCurrent(byref(current))
        if current.value == self._handle:
            status = cuda.cuLaunchKernel(*call)
        else:
            with self._current():
                status = cuda.cuLaunchKernel(*call)
        if status:
            _check(cuda, status, f"Launching Apogee's kernel {name}")

    def read_global(self, module: c_void_p, name: str) -> bytes:
        """A module's variable, once the default stream has finished."""
        address, size = c_void_p(), c_size_t()
        with self._current():
            self._call("cuModuleGetGlobal_v2", byref(address), byref(size), module, name.encode())
            buffer = ctypes.create_string_buffer(size.value)
            self._call("cuMemcpyDtoH_v2", buffer, address, size)
        return buffer.raw

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        with self._current():
            self._call("cuStreamIsCapturing", stream, byref(status))
        return status.value != 0


@functools.lru_cache(maxsize=None)
def context(index: int) -> Context:
    return Context(library(), index)
