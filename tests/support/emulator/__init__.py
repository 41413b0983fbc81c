"""A GPU made of the host: the real `.cu` files and the real host code, behind the interfaces of NVRTC and the driver.

It cannot see races or speed.
"""

import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from apogee._runtime import disk_cache, driver
from apogee._runtime.gpu import Gpu, Source
from apogee._runtime.nvrtc import CompileError

HERE = Path(__file__).parent
COMPILER = shutil.which("g++") if sys.platform == "linux" else None
INVALID_VALUE, INVALID_CONTEXT, REFUSED_IN_CAPTURE = 1, 201, 900
_RELAXED = 2


def _build(files, main, *options):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        command = [COMPILER, "-std=c++14", "-shared", "-fPIC", "-fno-exceptions", "-pipe", "-w", "-I.", *options]
        result = subprocess.run(
            [*command, "-x", "c++", main, "-o", "out.so"], cwd=folder, capture_output=True, text=True
        )
        if result.returncode:
            raise CompileError(result.stderr + files.get("variant.cuh", ""))
        return Path(folder, "out.so").read_bytes()


def _open(image, mode=ctypes.DEFAULT_MODE):
    # A name of its own, or the loader would return an earlier library. PyDLL keeps the GIL: grids take turns.
    with tempfile.NamedTemporaryFile(suffix=hashlib.sha256(image).hexdigest() + ".so") as file:
        file.write(image)
        file.flush()
        return ctypes.PyDLL(file.name, mode)


@functools.lru_cache(maxsize=None)
def _fibers():
    source = (HERE / "fibers.cpp").read_text()
    key = hashlib.sha256(source.encode()).hexdigest()
    image = disk_cache.read(key) or _build({"fibers.cpp": source}, "fibers.cpp", "-O1", "-fcf-protection=none")
    disk_cache.write(key, image)
    library = _open(image, ctypes.RTLD_GLOBAL)
    library.run_grid.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return library


class HostCompiler:
    """Stands for NVRTC."""

    location = "the host's compiler"

    def __init__(self):
        self._own = {
            "cuda.h": (HERE / "cuda.h").read_text(),
            "_runtime/intrinsics.cuh": (HERE / "intrinsics.cuh").read_text(),
        }
        self.version = (
            0,
            int(hashlib.sha256(repr([self._own, Path(__file__).read_text()]).encode()).hexdigest()[:8], 16),
        )
        self.compiled = []

    def target(self, card):
        return "host"

    def options(self, target):
        return ["-O0", "-fno-gnu-unique", "-Wl,-Bsymbolic", "-nostdlib", "-lm"]

    def compile(self, name, files, options):
        self.compiled.append(files)
        lines = ['#include "cuda.h"', f'#include "{name}"']
        for kernel in Source(name).kernel_names():
            lines.append(f'extern "C" void call_{kernel}(void* bytes) {{ call_with_bytes({kernel}, bytes); }}')
            lines.append(f'extern "C" int bytes_of_{kernel}() {{ return argument_bytes({kernel}); }}')
        for variable in re.findall(r"^__device__ \w+ (\w+)\[", files[name], re.MULTILINE):
            lines.append(f'extern "C" int bytes_of_{variable}() {{ return sizeof({variable}); }}')
        return _build({**files, **self._own, "main.cpp": "\n".join(lines)}, "main.cpp", *options), ""


class FakeCuda:
    """Stands for the driver's library. It insists on the right context, and can record launches as a graph does."""

    def __init__(self):
        self.launches = []  # the names
        self.recording = None  # a list, during a capture
        self.refuses_loads_in_capture = False
        self._objects, self._thread = [None], threading.local()

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _give(self, pointer, value):
        pointer._obj.value = value
        return 0

    def _handle(self, pointer, value):
        self._objects.append(value)
        return self._give(pointer, len(self._objects) - 1)

    def cuInit(self, flags):
        return 0

    def cuGetErrorName(self, status, name):
        return self._give(name, b"CUDA_ERROR_EMULATED")

    def cuDeviceGet(self, device, index):
        return self._give(device, index)

    def cuDeviceGetAttribute(self, value, code, device):
        return self._give(value, {driver.MULTIPROCESSORS: 4, driver.MAJOR: 5, driver.MINOR: 0}[code])

    def cuDevicePrimaryCtxRetain(self, handle, device):
        return self._give(handle, 100 + device.value)

    def cuCtxGetCurrent(self, handle):
        return self._give(handle, self.contexts[-1] if self.contexts else None)

    def cuCtxPushCurrent_v2(self, handle):
        self.contexts.append(handle)
        return 0

    def cuCtxPopCurrent_v2(self, handle):
        return self._give(handle, self.contexts.pop())

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = getattr(self._thread, "mode", 0), mode._obj.value
        return self._give(mode, before)

    def cuStreamIsCapturing(self, stream, status):
        return self._give(status, int(self.recording is not None))

    def cuModuleLoadData(self, module, image):
        if self.recording is not None and (self.refuses_loads_in_capture or self._thread.mode != _RELAXED):
            return REFUSED_IN_CAPTURE
        _fibers()
        return self._handle(module, (_open(image), self.contexts[-1]))

    def cuModuleGetFunction(self, function, module, name):
        library, context = self._objects[module.value]
        entry, size = (getattr(library, prefix + name.decode()) for prefix in ("call_", "bytes_of_"))
        return self._handle(function, (name.decode(), entry, size(), context))

    def cuModuleGetGlobal_v2(self, address, size, module, name):
        library = self._objects[module.value][0]
        self._give(size, getattr(library, "bytes_of_" + name.decode())())
        return self._give(address, ctypes.addressof(ctypes.c_char.in_dll(library, name.decode())))

    def cuMemcpyDtoH_v2(self, target, source, size):
        ctypes.memmove(target, source, size.value)
        return 0

    def cuLaunchKernel(self, function, blocks, y, z, threads, ty, tz, shared, stream, parameters, extra):
        name, entry, size, context = self._objects[function.value]
        given = parameters._obj._objects
        if self.contexts[-1:] != [context]:
            return INVALID_CONTEXT
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and size <= min(len(given), 4096) < size + 16):
            return INVALID_VALUE
        self.launches.append(name)
        run = functools.partial(_fibers().run_grid, entry, ctypes.create_string_buffer(given), blocks, threads)
        if self.recording is None or name == "probe":
            return run()
        self.recording.append(run)
        return 0


def new_gpu(index=0, cuda=None):
    cuda = cuda or FakeCuda()
    gpu = Gpu(driver.Context(cuda, index), HostCompiler())
    gpu.cuda = cuda
    return gpu


shared_gpu = functools.lru_cache(maxsize=None)(new_gpu)
