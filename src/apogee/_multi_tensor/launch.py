"""Running a program as kernels."""

from __future__ import annotations

import array
import functools
import struct
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.codegen import Shape, Variant
from apogee._multi_tensor.graph import Program, Source
from apogee._multi_tensor.layout import Section
from apogee._multi_tensor.table import make_grid, upload, upload_stream
from apogee._multi_tensor.tracing import Arguments
from apogee._runtime import gpu as runtime
from apogee._runtime.gpu import Gpu
from apogee._runtime.streams import stream_handle

_HELPER_THREADS = 128  # as in map.cu and scalars.cu
_HEAD = struct.Struct("Q4i")


def choose_shape(program: Program, variant: Variant) -> Shape:
    """The fastest of a sweep on an H100. For plain updates, any shape reaches the floor."""
    if program.totals:
        return Shape(256, 4, block_limit=2**15) if variant.writes else Shape(256, 8, block_limit=2**13)
    if len(variant.columns) == 1:  # clipping, which mostly has nothing to do and then costs only its blocks' starts
        return Shape(256, 4, block_limit=2**13)
    if any(node.kind is Source.NOISE for node in program.element):  # its set-up is worth sharing
        return Shape(64, 2 if variant.loaded_bytes > 48 else 1, least_span=3)
    if any(node.kind is Source.DIFFERS for node in program.element):
        return Shape(64, 2)
    return Shape(128, 4 if variant.loaded_bytes <= 16 else 2)


class _Compiled:
    """A program's kernels on one GPU."""

    def __init__(self, gpu: Gpu, program: Program, path: str) -> None:
        self.program, self.variant = program, Variant(program)
        self.shape = choose_shape(program, self.variant)
        self.kernels = gpu.kernels(runtime.Source(path, self.variant.header(self.shape)))
        self._pointers = struct.Struct(f"3Q2i{2 * len(program.inputs)}Q16x")
        self._real = "d" if program.real is torch.float64 else "f"
        self._last: tuple[bytes | None, bytes] = (None, b"")

    def tail(self, arguments: Arguments, *outputs: int) -> bytes:
        """The kernel's argument from `prepared` on."""
        numbers, last = array.array("d", arguments.numbers).tobytes(), self._last
        if numbers != last[0]:
            values = self.program.host_values(arguments.numbers).__getitem__
            wide = array.array("d", [*map(values, self.variant.wide), 0])
            narrow = array.array(self._real, [*map(values, self.variant.narrow), 0, 0])  # with room for padding
            last = self._last = (numbers, wide.tobytes() + narrow.tobytes())
        inputs = [0 if each is None else each.data_ptr() for pair in arguments.inputs for each in pair]
        return self._pointers.pack(*outputs, *inputs) + last[1]


_compiled = functools.lru_cache(maxsize=1024)(_Compiled)


class SectionKernels:
    """A program for the rows of one section, with the tables that it last used."""

    def __init__(self, program: Program, section: Section) -> None:
        assert section.gpu is not None
        self.program, self.compiled = program, _compiled(section.gpu, program, "_multi_tensor/map.cu")
        shape, self.count = self.compiled.shape, len(section.rows)
        tile = shape.threads * shape.unroll * self.compiled.variant.width
        self.grid = make_grid(section.sizes, section.rows, tile, shape.block_limit, shape.least_span)
        self._last: tuple[Any, bytes, list[Tensor]] = (None, b"", [])

    def head(self, section: Section, addresses: Sequence[bytes]) -> tuple[Any, bytes, list[Tensor]]:
        """The kernel's argument up to `prepared`, between what it depends on and the tables that it points to."""
        device, last = section.device, self._last
        stream = upload_stream(device)
        if last[0] != (stream, addresses):
            grid, columns = self.grid, [section.pick(each, addresses[each]) for each in self.compiled.variant.columns]
            tables = [upload(device, packed, stream) for packed in (grid.table, *columns)]
            head = _HEAD.pack(tables[0].data_ptr(), self.count, grid.span, grid.guide_shift, grid.blocks)
            head += array.array("Q", [*(table.data_ptr() for table in tables[1:]), 0]).tobytes()
            last = self._last = ((stream, addresses), head, tables)
        return last


class Launch:
    """One call on one section, with all its memory allocated and its kernels loaded."""

    __slots__ = ("_arguments", "_device", "_held", "_kernels")

    def __init__(
        self,
        kernels: SectionKernels,
        section: Section,
        addresses: Sequence[bytes],
        arguments: Arguments,
        totals: Tensor | None,
    ) -> None:
        compiled, program = kernels.compiled, kernels.program
        _, head, tables = kernels.head(section, addresses)
        prepared, partials = len(compiled.variant.prepared) * kernels.count, program.totals * kernels.grid.blocks
        scratch, outputs = None, [0, 0, 0, 0, 0]
        if prepared or partials:
            scratch = torch.empty(prepared + partials, dtype=program.real, device=section.device)
            outputs[:2] = scratch.data_ptr(), scratch.data_ptr() + prepared * scratch.element_size()
        if totals is not None:
            outputs[2:] = totals.data_ptr(), totals.shape[1], totals.dtype is torch.float64
        self._kernels, self._device, self._held = kernels, section.device, (tables, scratch, arguments, totals)
        self._arguments = head + compiled.tail(arguments, *outputs)

    def __call__(self) -> None:
        kernels, stream, arguments = self._kernels, stream_handle(self._device), self._arguments
        compiled, count = kernels.compiled, kernels.count
        if compiled.variant.prepares:
            compiled.kernels["prepare_rows"].launch(-(-count // _HELPER_THREADS), _HELPER_THREADS, stream, arguments)
        compiled.kernels["map"].launch(kernels.grid.blocks, compiled.shape.threads, stream, arguments)
        if kernels.program.totals:
            compiled.kernels["fold_rows"].launch(kernels.program.totals * count, _HELPER_THREADS, stream, arguments)


class ScalarLaunch:
    """One call of a job without rows."""

    def __init__(self, gpu: Gpu, program: Program, arguments: Arguments, device: torch.device) -> None:
        self._compiled, self._device, self._held = (
            _compiled(gpu, program, "_multi_tensor/scalars.cu"),
            device,
            arguments,
        )
        terms = [values for (values, _), kind in zip(arguments.inputs, program.inputs) if kind.summed]
        head = _HEAD.pack(*((terms[0].data_ptr(), terms[0].numel()) if terms else (0, 0)), 0, 0, 0)
        self._arguments = head + bytes(8) + self._compiled.tail(arguments, 0, 0, 0, 0, 0)

    def __call__(self) -> None:
        self._compiled.kernels["compute"].launch(1, _HELPER_THREADS, stream_handle(self._device), self._arguments)
