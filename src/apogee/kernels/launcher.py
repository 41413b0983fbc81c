"""Compiles and launches every Triton kernel. Importing this module imports Triton."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from apogee._runtime.streams import stream_handle
from apogee._runtime.versions import current_gpu

_TRITON_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.bool: "u8",
}


def triton_dtype(dtype: torch.dtype) -> Any:
    """The arithmetic type that kernels take as their FLOAT constant."""
    return tl.float64 if dtype is torch.float64 else tl.float32


class Kernel:
    """Decorates a kernel in place of `triton.jit`.

    We state the signature ourselves instead of letting Triton infer it on each call. That shortens the host
    time of a launch, lets float arguments be float64, and keeps changing integers from causing recompiles.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = triton.jit(function)
        parameters = inspect.signature(function).parameters
        self._names = list(parameters)
        self._variable_positions = [i for i, p in enumerate(parameters.values()) if p.annotation is not tl.constexpr]
        self._loaded: dict[tuple[Any, ...], Any] = {}

    def launch(self, programs: int, device: torch.device, *args: Any, warps: int, double: bool = False) -> None:
        """Queue the kernel on the current stream of `device`. With `double`, Python floats arrive as float64."""
        if programs == 0:
            return
        if device.type == "cpu":
            numbers = (int(x) if type(x) is bool and i in self._variable_positions else x for i, x in enumerate(args))
            self.function[(programs,)](*numbers)  # in Triton's interpreter, which takes bools as constants only
        elif device.index == current_gpu():
            self._launch_here(programs, device, args, warps, double)
        else:
            with torch.cuda.device(device):
                self._launch_here(programs, device, args, warps, double)

    def compile(self, args: Sequence[Any], warps: int, double: bool, target: Any = None) -> Any:
        """Build the variant that serves `args`, for `target` or else for the current GPU."""
        signature, constants, hints = {}, {}, {}
        for position, (name, arg) in enumerate(zip(self._names, args)):
            if position not in self._variable_positions or arg is None:
                signature[name], constants[name] = "constexpr", arg
            elif isinstance(arg, Tensor):
                signature[name] = "*" + _TRITON_TYPES[arg.dtype]
                if arg.data_ptr() % 16 == 0:
                    hints[(position,)] = [["tt.divisibility", 16]]
            elif isinstance(arg, float):
                signature[name] = "fp64" if double else "fp32"
            else:
                signature[name] = "i32" if -(2**31) <= arg < 2**31 else "i64"
        source = triton.compiler.ASTSource(self.function, signature, constants, hints)
        return triton.compile(source, target=target, options={"num_warps": warps, "enable_fp_fusion": True})

    def variant(self, args: Sequence[Any], warps: int, double: bool) -> tuple[tuple[Any, ...], list[Any]]:
        """All that `compile` looks at, as compiled code checks nothing; and `args` with addresses for tensors."""
        traits, values = [*args, warps, double], list(args)
        for position in self._variable_positions:
            arg = args[position]
            if type(arg) is float:
                traits[position] = float
            elif type(arg) in (int, bool):
                traits[position] = -(2**31) <= arg < 2**31
            elif arg is not None:
                values[position] = address = arg.data_ptr()
                traits[position] = (arg.dtype, address % 16 == 0)
        return tuple(traits), values

    def _launch_here(self, programs: int, device: torch.device, args: Sequence[Any], warps: int, double: bool) -> None:
        traits, values = self.variant(args, warps, double)
        key = (device.index, traits)
        loaded = self._loaded.get(key)
        if loaded is None:
            compiled = self.compile(args, warps, double)
            # Reading `run` loads the code, which lasts as long as `compiled` does.
            loaded = self._loaded[key] = (compiled.run, compiled.function, compiled.packed_metadata, compiled)
        run, function, metadata, _ = loaded
        # The three Nones leave out the hooks of Triton's own profiler, which cost a third of a launch.
        run(programs, 1, 1, stream_handle(device), function, metadata, None, None, None, *values)
