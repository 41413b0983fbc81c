"""NVRTC, the run-time compiler that comes with every CUDA build of torch: finding it, and compiling with it."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import torch

from apogee._runtime.errors import Unavailable
from apogee._runtime.versions import major_minor

# Before 11.2, NVRTC cannot list its architectures.
_EARLY_ARCHITECTURES = (50, 52, 60, 61, 70, 75, 80, 86)
_NEWEST_OF_EARLY = {(11, 0): 80, (11, 1): 86}
_EMBEDDED = (53, 62, 72, 87)  # Jetsons': no other card runs their code
_SIGNATURES: dict[str, list[Any]] = {
    "nvrtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p],
    "nvrtcCompileProgram": [c_void_p, c_int, c_void_p],
}


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message has its log."""


def _strings(values: Sequence[str]) -> Any:
    return (c_char_p * len(values))(*(value.encode() for value in values))


class Nvrtc:
    """One NVRTC library, given by its path or its bare name."""

    def __init__(self, location: str) -> None:
        self.location = location
        if os.path.isabs(location):  # NVRTC loads these by name, and does not always look beside itself
            folder = Path(location).parent
            for builtins in sorted([*folder.glob("libnvrtc-builtins.so*"), *folder.glob("nvrtc-builtins64_*.dll")]):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(location)
        for function, argtypes in _SIGNATURES.items():
            getattr(self._library, function).argtypes = argtypes
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = (major.value, minor.value)

    def _call(self, function: str, *args: Any) -> None:
        status = getattr(self._library, function)(*args)
        if status != 0:
            raise CompileError(f"{function} failed with NVRTC error {status}.")

    def architectures(self) -> list[int]:
        if self.version < (11, 2):
            return [each for each in _EARLY_ARCHITECTURES if each <= _NEWEST_OF_EARLY.get(self.version, 75)]
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        known = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        return sorted(each for each in known if each >= _EARLY_ARCHITECTURES[0])

    def target(self, card: int) -> str:
        """Machine code where NVRTC knows the card, since an older driver refuses newer PTX; else PTX for the driver."""
        known = self.architectures()
        if card in known and self.version >= (11, 1):
            return f"sm_{card}"
        usable = [each for each in known if each == card or (each < card and each not in _EMBEDDED)]
        if not usable:
            raise Unavailable(
                f"NVRTC {self.version[0]}.{self.version[1]} starts at sm_{known[0]}, and this GPU is sm_{card}; "
                "install a torch that was built for it"
            )
        return f"compute_{usable[-1]}"

    def options(self, target: str) -> list[str]:
        own_cache = ["--no-cache"] if self.version >= (12, 9) else []  # which would start the driver
        return [f"--gpu-architecture={target}", "--std=c++14", "-default-device", *own_cache]

    def compile(self, name: str, files: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
        """The code and the log for the file `name`, which may include the others."""
        # In a thread of its own, because some versions leave the caller in the C locale. An executor would refuse
        # to work while Python exits.
        outcome: list[Any] = []

        def work() -> None:
            try:
                outcome.append(self._compile(name, files, options))
            except Exception as error:
                outcome.append(error)

        thread = threading.Thread(target=work, name="apogee-nvrtc")
        thread.start()
        thread.join()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _compile(self, name: str, files: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
        program, headers = c_void_p(), [each for each in files if each != name]
        includes = (len(headers), _strings([files[each] for each in headers]), _strings(headers))
        self._call("nvrtcCreateProgram", byref(program), files[name].encode(), name.encode(), *includes)
        try:
            status = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status != 0:
                raise CompileError(f"NVRTC could not compile {name} (error {status}):\n{log}")
            return self._output(program, "CUBIN" if "=sm_" in options[0] else "PTX"), log
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, buffer)
        return buffer.raw


def candidates(cuda: tuple[int, ...]) -> Iterator[str]:
    """Where the NVRTC of a torch built on this CUDA may be: files first, as torch need not have loaded it yet."""
    major, minor = cuda
    tag = f"{major}" if major >= 12 else "11.2" if cuda >= (11, 2) else f"{major}.{minor}"
    if sys.platform == "win32":
        yield f"nvrtc64_{major * 10 if major >= 12 else tag.replace('.', '')}_0.dll"
        return
    wheels = [Path(entry, "nvidia", each, "lib") for entry in sys.path for each in (f"cu{major}", "cuda_nvrtc")]
    for folder in (Path(torch.__file__).parent / "lib", *wheels, Path(sys.prefix, "lib")):
        for pattern in (f"libnvrtc.so.{tag}", f"libnvrtc-{'[0-9a-f]' * 8}.so.{tag}"):
            yield from (str(path.absolute()) for path in sorted(folder.glob(pattern)))
    yield f"libnvrtc.so.{tag}"


@functools.lru_cache(maxsize=None)
def find() -> Nvrtc:
    """The library that APOGEE_NVRTC names, or else torch's own."""
    chosen = os.environ.get("APOGEE_NVRTC")
    if not chosen and torch.version.cuda is None:
        raise Unavailable("this torch was built without CUDA")
    failures = []
    for location in [os.path.abspath(chosen)] if chosen else candidates(major_minor(str(torch.version.cuda))):
        try:
            return Nvrtc(location)
        except (OSError, AttributeError) as error:  # the latter for a library that is not NVRTC
            failures.append(error)
    raise Unavailable(
        f"NVRTC does not load ({failures[0]}); reinstall torch with its dependencies, "
        "or set APOGEE_NVRTC to the path of that library"
    )
