"""The norms as kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apogee._ops.column_sums import plan_column_sums
from apogee._ops.define import Results, Run
from apogee._ops.launching import (
    WARP,
    allocator,
    copying,
    divide_up,
    dtype_of,
    launcher,
    needs_copy,
    power_of_two,
    real_of,
    rows_of,
    variant,
    vector_width,
)
from apogee._ops.layer_norm.reference import least_divisor, width_of_rows
from apogee._runtime.gpu import Gpu, Source
from apogee._runtime.tensors import width_of

_JOINERS = 128  # as in the kernels
_REGISTERS = 2**16  # of a multiprocessor, on every card


class Shape(NamedTuple):
    team: int  # threads for each row, or each slice of one
    parts: int  # accesses of each operand that a thread holds
    registers: int  # that a thread may take
    reads_ahead: bool = False  # whether the backward holds the weight and the next row, too

    @property
    def threads(self) -> int:
        return self.team if self.team > WARP else 128

    @property
    def resident(self) -> int:
        """Blocks on each multiprocessor."""
        warps = 4 * (_REGISTERS // 4 // (WARP * self.registers))  # each quarter has its own registers
        return min(WARP * warps, 1024) // self.threads

    def constants(self, width: int, vector: int) -> dict[str, Any]:
        sliced = self.team * self.parts * vector < width
        sizes = dict(TEAM=self.team, PARTS=self.parts, VECTOR=vector, THREADS=self.threads, RESIDENT=self.resident)
        return dict(sizes, SLICED=sliced)


def _registers(vector: int, dtype: torch.dtype) -> int:
    """For one access. Below 8 bytes, each element takes its own."""
    size = vector * width_of(dtype)
    return size // 4 if size >= 8 else vector


def _team_for(chunks: int, parts: int, least: int) -> tuple[int, int]:
    team = divide_up(chunks, parts)
    team = divide_up(team, WARP) * WARP if team > WARP else max(power_of_two(team), min(power_of_two(chunks), least))
    return team, divide_up(chunks, team)


def forward_shape(chunks: int, is_double: bool) -> Shape:
    """For a row of `chunks` accesses. Few threads with much work each spend least on the sums."""
    if chunks > 4096 or (is_double and chunks > 2048):
        return Shape(256, 4, 128 if is_double else 64)
    if chunks > 1024 and not is_double:
        return Shape(*_team_for(chunks, 8, 4), 128)
    return Shape(*_team_for(chunks, 4, 4), 128 if is_double else 64)


def backward_shape(chunks: int, held: int, ahead: int, is_double: bool) -> Shape:
    """A thread needs `held` registers for each of its accesses, and `ahead` more to read the next row meanwhile."""
    most = min((48 if is_double else 96) // held, 4 if held > 8 else 8)
    for registers, room in () if is_double else ((128, 80), (168, 144)):
        parts = min(room // (held + ahead), most)
        shape = Shape(*_team_for(chunks, power_of_two(parts + 1) // 2, 8), registers, reads_ahead=True)
        if shape.threads * shape.resident * registers >= 0.8 * _REGISTERS:
            return shape
    if chunks > 512 * most:
        return Shape(256, min(most, 2), 128)
    return Shape(*_team_for(chunks, most, 8), 128)


def _switches(weight: Tensor | None, bias: Tensor | None, rms: bool, plus_one: bool) -> dict[str, Any]:
    present = dict(HAS_WEIGHT=weight is not None, HAS_BIAS=bias is not None)
    return dict(
        present, Weight=dtype_of(weight), Bias=dtype_of(bias), RMS=rms, PLUS_ONE=plus_one and weight is not None
    )


def plan_forward(
    gpu: Gpu, x: Tensor, weight: Tensor | None, bias: Tensor | None,
    shape: tuple[int, ...], eps: float, rms: bool, plus_one: bool, dtype: torch.dtype, input_dtype: torch.dtype,
) -> Run:  # fmt: skip
    device, sizes, width, real = x.device, x.shape, width_of_rows(shape), real_of(x, weight, bias)
    rows, layout = x.numel() // width, rows_of(x, width)
    vector = vector_width([x.dtype, dtype, *[real] * (real is torch.float64)], width, layout.stride)
    chosen = forward_shape(width // vector, real is torch.float64)
    slices = divide_up(width, chosen.team * chosen.parts * vector)
    types = dict(Real=real, X=x.dtype, Y=dtype)
    header = variant(**types, **_switches(weight, bias, rms, plus_one), **chosen.constants(width, vector))
    source = Source("_ops/layer_norm/forward.cu", header)

    def launch(name: str, blocks: int, threads: int, measures: bool) -> Any:
        return launcher(gpu, device, source, name, blocks, threads, rows, width, layout.stride, slices, measures, eps)

    blocks = slices * divide_up(rows, chosen.threads // chosen.team)
    launches = [launch("normalize", blocks, chosen.threads, False)]
    if slices > 1:
        launches[:0] = launch("normalize", blocks, chosen.threads, True), launch("join_slices", rows, _JOINERS, True)

    new_y, new_statistic = allocator(sizes, dtype, device), allocator((rows,), real, device)

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Results:
        y, invvar, mean = new_y(), new_statistic(), None if rms else new_statistic()
        partials = invvar.new_empty(2 * blocks) if slices > 1 else None
        for each in launches:
            each(x, weight, bias, y, invvar, mean, partials)
        return y, invvar, mean

    return copying(run, layout.copies, needs_copy(weight), needs_copy(bias))


def plan_backward(
    gpu: Gpu, dy: Tensor, saved: Tensor, weight: Any, bias: Any, invvar: Tensor, mean: Tensor | None,
    shape: tuple[int, ...], eps: float, rms: bool, plus_one: bool, dtype: torch.dtype, from_output: bool,
    sums_weight: bool, sums_bias: bool,
) -> Run:  # fmt: skip
    device, sizes, width, real = dy.device, dy.shape, width_of_rows(shape), invvar.dtype
    rows, layouts = dy.numel() // width, [rows_of(dy, width), rows_of(saved, width)]
    strides, is_double = [layout.stride for layout in layouts], real is torch.float64
    summed = [each.dtype for each, sums in ((weight, sums_weight), (bias, sums_bias)) if sums]
    vector = vector_width([dy.dtype, saved.dtype, dtype, *[real] * is_double], width, *strides)
    operands = _registers(vector, dy.dtype) + _registers(vector, saved.dtype)
    held = operands + len(summed) * _registers(vector, real) + 4 * from_output
    ahead = operands + (0 if weight is None else _registers(vector, weight.dtype))
    chosen = backward_shape(width // vector, held, ahead, is_double)
    slices = divide_up(width, chosen.team * chosen.parts * vector)
    workers = min(
        divide_up(rows, chosen.threads // chosen.team), max(gpu.multiprocessors * chosen.resident // slices, 1)
    )
    header = variant(
        Real=real, Dy=dy.dtype, Saved=saved.dtype, Dx=dtype, FROM_OUTPUT=from_output, SUMS_WEIGHT=sums_weight,
        SUMS_BIAS=sums_bias, READS_AHEAD=chosen.reads_ahead,
        **_switches(weight, bias, rms, plus_one), **chosen.constants(width, vector),
    )  # fmt: skip
    source = Source("_ops/layer_norm/backward.cu", header)

    def launch(name: str, blocks: int, threads: int, measures: bool) -> Any:
        numbers = (rows, width, *strides, slices, workers, measures, least_divisor(eps))
        return launcher(gpu, device, source, name, blocks, threads, *numbers)

    launches = [launch("differentiate", workers * slices, chosen.threads, False)]
    if slices > 1:
        launches[:0] = (
            launch("differentiate", workers * slices, chosen.threads, True),
            launch("join_slices", rows, _JOINERS, True),
        )
    add_up = plan_column_sums(gpu, device, real, workers, width, *summed) if summed else None

    new_dx, new_partials = allocator(sizes, dtype, device), allocator((len(summed), workers, width), real, device)
    new_sums = [allocator(shape, each, device) for each in summed]

    def run(dy: Tensor, saved: Tensor, weight: Any, bias: Any, invvar: Tensor, mean: Tensor | None) -> Results:
        dx, partials = new_dx(), new_partials() if summed else None
        slice_sums = invvar.new_empty(2 * rows * slices) if slices > 1 else None
        for each in launches:
            each(dy, saved, invvar, mean, weight, bias, dx, partials, slice_sums)
        dweight, dbias = new_sums[0]() if sums_weight else None, new_sums[-1]() if sums_bias else None
        if add_up is not None:
            add_up(partials, dweight if sums_weight else dbias, dbias)
        return dx, dweight, dbias

    return copying(run, *(layout.copies for layout in layouts), *map(needs_copy, (weight, bias, invvar, mean)))
