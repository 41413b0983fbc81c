"""A GPU that runs our kernels: from source files to launches."""

from __future__ import annotations

import functools
import hashlib
import pkgutil
import posixpath
import re
import struct
from typing import Any, NamedTuple

import torch

from apogee._runtime import disk_cache, driver
from apogee._runtime.errors import Unavailable

C_TYPES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "int64",
}
_VARIANT = "variant.cuh"
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_KERNEL = re.compile(r"^(?:PACKED_)?KERNEL\([\w, ]+\) (\w+)\(", re.MULTILINE)
_PROBE_ANSWERS = (8128.0, 127.0, 2048.0, 2052.0, 256.0, 260.0, 0.75, 12.0)  # probe.cu says why


@functools.lru_cache(maxsize=None)
def _read(path: str) -> str:
    return (pkgutil.get_data("apogee", path) or b"").decode()


class Source(NamedTuple):
    """A `.cu` file by its path in the package, and the generated header that it may include as "variant.cuh"."""

    path: str
    variant: str = ""

    def files(self) -> dict[str, str]:
        """The file and all that it includes. Other includes are paths in the package."""
        files, waiting = {_VARIANT: self.variant}, [self.path]
        for path in waiting:
            if path not in files:
                files[path] = _read(path)
                waiting += _INCLUDE.findall(files[path])
        return files

    def kernel_names(self) -> list[str]:
        return _KERNEL.findall(_read(self.path))


class Kernel(NamedTuple):
    context: driver.Context
    function: Any
    name: str

    def launch(self, blocks: int, threads: int, stream: int, arguments: bytes) -> None:
        if blocks:
            self.context.launch(self.function, self.name, blocks, threads, stream, arguments)


class Gpu:
    """Building one proves that the kernels work here, or raises."""

    def __init__(self, context: driver.Context, compiler: Any) -> None:
        self.compiler, self._context = compiler, context
        self.multiprocessors = context.attribute(driver.MULTIPROCESSORS)
        self.target = compiler.target(10 * context.attribute(driver.MAJOR) + context.attribute(driver.MINOR))
        self._loaded: dict[Source, tuple[Any, dict[str, Kernel]]] = {}
        self._probe()

    def kernels(self, source: Source) -> dict[str, Kernel]:
        """The file's kernels by name, compiled and loaded."""
        if source not in self._loaded:
            names, stem = source.kernel_names(), posixpath.basename(source.path)
            module, functions = self._context.load(self._code(source), names)
            loaded = {name: Kernel(self._context, each, f"{stem}:{name}") for name, each in zip(names, functions)}
            self._loaded[source] = (module, loaded)
        return self._loaded[source][1]

    def _code(self, source: Source) -> bytes:
        files, options = source.files(), self.compiler.options(self.target)
        key = hashlib.sha256(repr((self.compiler.version, options, sorted(files.items()))).encode()).hexdigest()
        code = disk_cache.read(key)
        if code is None:
            code, _ = self.compiler.compile(source.path, files, options)
            disk_cache.write(key, code)
        return code

    def _probe(self) -> None:
        """Try the shared header on this card, through the driver alone, so that torch sees no wait and no memory."""
        source = Source("_runtime/probe.cu")
        kernel = self.kernels(source)["probe"]
        with self._context.relaxed():
            kernel.launch(1, 32, 0, struct.pack("f", 1.0))
            answers = struct.unpack("8f", self._context.read_global(self._loaded[source][0], "answers"))
        if answers != _PROBE_ANSWERS:
            raise Unavailable(
                f"a trial kernel answered {answers}, not {_PROBE_ANSWERS}; update the NVIDIA driver, and report this"
            )
