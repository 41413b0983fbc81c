"""What the plans of all ops share: variants, arguments, and the layout of their operands."""

from __future__ import annotations

import functools
import struct
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._runtime import versions
from apogee._runtime.gpu import C_TYPES, Gpu, Source
from apogee._runtime.streams import stream_handle
from apogee._runtime.tensors import compute_dtype, width_of

ACCESS_BYTES, WARP = 16, 32


def variant(**names: Any) -> str:
    """The header "variant.cuh": a typedef for each dtype, and a constant for each bool or int."""
    return "".join(
        f"typedef {C_TYPES[value]} {name};\n"
        if isinstance(value, torch.dtype)
        else f"constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {int(value)};\n"
        for name, value in names.items()
    )


def launcher(
    gpu: Gpu, device: torch.device, source: Source, name: str, blocks: int, threads: int, *numbers: int | float
) -> Callable[..., None]:
    """A function that launches the kernel on some tensors or Nones.

    The kernel's one struct holds their addresses, and then the `numbers`: an int as int64, and a float as double.
    """
    launch = gpu.kernels(source)[name].launch
    tail = struct.pack("".join("d" if isinstance(number, float) else "q" for number in numbers), *numbers)

    def run(*tensors: Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        launch(blocks, threads, stream_handle(device), struct.pack(f"{len(addresses)}Q", *addresses) + tail)

    return run


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """`order` lists the dimensions from the outermost in memory."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return strides


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Callable[[], Tensor]:
    """Makes empty tensors, which are contiguous unless `strides` are given."""
    sizes = tuple(map(int, shape))
    steps = tuple(dense_strides(sizes) if strides is None else strides)
    usual = functools.partial(torch.empty_strided, sizes, steps, dtype=dtype, device=device)
    quick, index = versions.EMPTY_ON_CURRENT_GPU, device.index
    if quick is None or device.type != "cuda":
        return usual
    return lambda: quick(sizes, steps, dtype) if versions.current_gpu() == index else usual()


def real_of(*tensors: Tensor | None) -> torch.dtype:
    """The dtype of the arithmetic."""
    return compute_dtype(tensor.dtype for tensor in tensors if tensor is not None)


def dtype_of(tensor: Tensor | None) -> torch.dtype:
    return torch.float32 if tensor is None else tensor.dtype


def power_of_two(least: int) -> int:
    return 1 << max(int(least) - 1, 0).bit_length()


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def vector_width(dtypes: Iterable[torch.dtype], *counts: int) -> int:
    """The most elements that one access can move, if they must divide all these sizes and strides."""
    width = ACCESS_BYTES // max(map(width_of, dtypes))
    while any(count % width for count in counts):
        width //= 2
    return width


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ACCESS_BYTES == 0


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class Rows(NamedTuple):
    """How a kernel reads a tensor as aligned rows: `stride` elements apart, in the tensor or in a copy."""

    stride: int
    copies: bool


def rows_of(tensor: Tensor | None, width: int, aligned: bool = True) -> Rows:
    """For rows of `width` elements, which are whole trailing dimensions."""
    if tensor is None:
        return Rows(width, False)
    if aligned and not is_aligned(tensor):
        return Rows(width, True)
    if tensor.is_contiguous():
        return Rows(width, False)
    outer = [(size, step) for size, step in zip(tensor.shape[:-1], tensor.stride()) if size > 1]
    is_even = all(step == size * inner for (_, step), (size, inner) in zip(outer, outer[1:]))
    if outer and is_even and tensor.shape[-1] == width and tensor.stride(-1) == 1:
        return Rows(outer[-1][1], False)
    return Rows(width, True)


def needs_copy(tensor: Tensor | None) -> bool:
    """To be contiguous and aligned."""
    return tensor is not None and not (tensor.is_contiguous() and is_aligned(tensor))


def copying(run: Callable[..., Any], *copies: bool) -> Callable[..., Any]:
    """`run`, on contiguous and aligned copies of the tensors that are marked."""
    if not any(copies):
        return run
    return lambda *tensors: run(*(dense_copy(each) if copy else each for each, copy in zip(tensors, copies)))  # type: ignore[arg-type]
