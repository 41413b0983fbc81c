"""GroupNorm as kernels. patches.cuh explains the words."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from apogee._ops.define import Results, Run
from apogee._ops.group_norm.reference import is_channels_last
from apogee._ops.launching import (
    WARP,
    allocator,
    copying,
    divide_up,
    dtype_of,
    is_aligned,
    launcher,
    needs_copy,
    power_of_two,
    real_of,
    variant,
    vector_width,
)
from apogee._runtime.gpu import Gpu, Source

_THREADS, _SUMMED = 256, 16  # as in the kernels
_MOST_STEPS = 256  # keeps a thread's running sums accurate
_LONGEST_FOLD = 32  # partials for each thread of `apply`


class Shape(NamedTuple):
    resident: int  # blocks on each multiprocessor, which bounds the registers
    depth: int  # accesses of each operand that a thread has under way
    least_patch: int  # elements, which bounds the memory of the partials
    strip: int = 64  # channels, where they are innermost
    waves: int = 1  # of blocks, at least
    prefetches: bool = True


def forward_shape(is_double: bool) -> Shape:
    return Shape(2 if is_double else 4, 4, 2**14, prefetches=False)


def backward_shape(is_double: bool) -> Shape:
    return Shape(2 if is_double else 3, 2, 2**15)


def _span(gpu: Gpu, shape: Shape, strips: int, length: int, team: int, vector: int) -> int:
    """Bands that just fill the GPU. Where few would fit, the last wave matters less among several."""
    slots = gpu.multiprocessors * shape.resident
    bands = max(slots * max(shape.waves, 1 if slots >= 4 * strips else 4) // strips, 1)
    steps = max(divide_up(length, bands * team), shape.least_patch // (_THREADS * vector))
    return team * min(steps, _MOST_STEPS)


def _plan_stages(
    gpu: Gpu, path: str, shape: Shape, x: Tensor, groups: int, extra_blocks: int, *numbers: float, **names: Any
) -> tuple[list[Callable[..., None]], int, bool]:
    """The launches, the number of partials, and whether `join_groups` runs."""
    samples, channels = x.shape[:2]
    positions, width, real = x.numel() // (samples * channels), channels // groups, names["Real"]
    channels_last = positions == 1 or is_channels_last(x)
    dtypes = [x.dtype, names.get("Dy", x.dtype), *[real] * (real is torch.float64)]
    vector = vector_width(dtypes, channels if channels_last else positions)
    if channels_last:
        across = min(shape.strip // vector, power_of_two(channels // vector), WARP)
        length, team, strip = positions, _THREADS // across, across * vector
    else:
        length = positions // vector
        team = WARP if length > 4 * WARP else 8
        strip = _THREADS // team
    strips = samples * divide_up(channels, strip)
    span = _span(gpu, shape, strips, length, team, vector)
    bands = divide_up(length, span)
    if max(strips * bands + extra_blocks, bands * channels) >= 2**31:
        raise RuntimeError(f"An input of shape {list(x.shape)} has too many samples or channels for GroupNorm.")
    folders = min(_THREADS // power_of_two(min(divide_up(strip - 1, width) + 1, strip)), WARP)
    joins = bands * width > folders * _LONGEST_FOLD

    tuning = dict(TEAM=team, VECTOR=vector, DEPTH=shape.depth, RESIDENT=shape.resident, PREFETCHES=shape.prefetches)
    source = Source(path, variant(**names, X=x.dtype, CHANNELS_LAST=channels_last, **tuning))
    sizes = (samples, channels, groups, width, length, span, bands, 0 if joins else folders, 1 / (width * positions))
    grids = dict(measure=strips * bands, join_groups=samples * groups * joins, apply=strips * bands + extra_blocks)
    launches = [
        launcher(gpu, x.device, source, name, blocks, _THREADS, *sizes, *numbers)
        for name, blocks in grids.items()
        if blocks
    ]
    return launches, 2 * samples * bands * channels, joins


def _arranger(tensor: Tensor, x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """What copies `tensor` so that it lies as the kernels read `x`, or None if it does already."""
    place = -1 if is_channels_last(x) else 1  # of the channels
    if is_aligned(tensor) and tensor.movedim(1, place).is_contiguous():
        return None
    return lambda each: each.movedim(1, place).clone(memory_format=torch.contiguous_format).movedim(place, 1)


def plan_forward(gpu: Gpu, x: Tensor, weight: Any, bias: Any, groups: int, eps: float, silu: bool) -> Run:
    device, real, count, arrange = x.device, real_of(x, weight, bias), 2 * len(x) * groups, _arranger(x, x)
    launches, partial_count, _ = _plan_stages(
        gpu, "_ops/group_norm/forward.cu", forward_shape(real is torch.float64), x, groups, 0, eps,
        Real=real, Weight=dtype_of(weight), Bias=dtype_of(bias), SILU=silu,
    )  # fmt: skip

    new_stats, new_partials = allocator([count], real, device), allocator([partial_count], real, device)

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Results:
        x = x if arrange is None else arrange(x)
        y, stats, partials = torch.empty_like(x), new_stats(), new_partials()
        for each in launches:
            each(x, weight, bias, y, stats, partials)
        return y, stats

    return copying(run, False, needs_copy(weight), needs_copy(bias))


def plan_backward(
    gpu: Gpu, dy: Tensor, x: Tensor, weight: Any, bias: Any, stats: Tensor,
    groups: int, silu: bool, sums_weight: bool, sums_bias: bool,
) -> Run:  # fmt: skip
    real, summers = stats.dtype, 2 * divide_up(x.shape[1], _SUMMED)
    launches, partial_count, joins = _plan_stages(
        gpu, "_ops/group_norm/backward.cu", backward_shape(real is torch.float64), x, groups, summers,
        Real=real, Dy=dy.dtype, Weight=dtype_of(weight), Bias=dtype_of(bias), SILU=silu,
    )  # fmt: skip
    scratch, arrange_dy, arrange_x = partial_count + joins * stats.numel(), _arranger(dy, x), _arranger(x, x)

    new_partials = allocator([scratch], real, x.device)
    new_dweight, new_dbias = (allocator([x.shape[1]], dtype_of(each), x.device) for each in (weight, bias))

    def run(dy: Tensor, x: Tensor, weight: Any, bias: Any, stats: Tensor) -> Results:
        dy, x = dy if arrange_dy is None else arrange_dy(dy), x if arrange_x is None else arrange_x(x)
        dx, partials = torch.empty_like(x), new_partials()
        dweight = new_dweight() if sums_weight else None
        dbias = new_dbias() if sums_bias else None
        for each in launches:
            each(dy, x, weight, bias, stats, dx, dweight, dbias, partials)
        return dx, dweight, dbias

    return copying(run, False, False, *map(needs_copy, (weight, bias, stats)))
