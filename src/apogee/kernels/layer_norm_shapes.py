"""How the norm kernels are launched. The tables come from a sweep over bfloat16 and float32 rows on an H200."""

import functools
from typing import Any, NamedTuple

import torch

from apogee.kernels.sizing import power_of_two, shared_memory


class ForwardShape(NamedTuple):
    rows: int  # for each program
    block: int  # columns in registers; a wider row is read twice, the second time from the cache
    warps: int


class BackwardShape(NamedTuple):
    rows: int  # for each turn of a program's loop
    block: int  # columns for each program; a wider row is shared out, after a first read for its sums
    warps: int
    stages: int  # above 1, later rows are fetched into shared memory meanwhile
    programs_per_processor: int
    sums_bias: bool = True  # or else the registers are full, and its gradient takes another read of dy


# The widest row that an entry serves: (LayerNorm's shape, RMSNorm's shape)
_FORWARD = {
    128: ((32, 128, 8), (16, 128, 4)),
    1024: ((2, 1024, 2), (2, 1024, 2)),
    2048: ((1, 2048, 2), (1, 2048, 2)),
    4096: ((1, 4096, 4), (1, 4096, 4)),
    6144: ((1, 8192, 4), (1, 8192, 8)),
    8192: ((1, 8192, 8), (1, 8192, 8)),
    12288: ((1, 4096, 8), (1, 16384, 8)),
    16384: ((1, 16384, 16), (1, 16384, 16)),
}
_BACKWARD: dict[int, tuple[Any, Any]] = {
    128: ((16, 128, 8, 4, 2), (16, 128, 8, 4, 2)),
    1024: ((1, 1024, 2, 4, 6), (2, 1024, 4, 3, 4)),
    2048: ((1, 2048, 4, 3, 4), (1, 2048, 4, 3, 3)),
    4096: ((1, 4096, 8, 3, 2), (1, 4096, 8, 3, 2)),
    6144: ((1, 8192, 8, 3, 1), (1, 8192, 16, 4, 1)),
    8192: ((1, 8192, 16, 3, 1), (1, 8192, 16, 3, 1)),
    12288: ((1, 16384, 16, 1, 1), (1, 16384, 16, 3, 1)),
    16384: ((1, 16384, 16, 1, 1, False), (1, 16384, 16, 1, 1)),
}
_FLOAT64_WIDTH = 2048  # the most that the registers hold of it


def _narrowed(rows: int, block: int, width: int) -> tuple[int, int]:
    """A tile of the same size, with no more columns than the width needs."""
    columns = min(block, power_of_two(width))
    return rows * block // columns, columns


@functools.lru_cache(maxsize=None)
def forward_shape(width: int, element_size: int, rms: bool) -> ForwardShape:
    limit = min((limit for limit in _FORWARD if limit >= width), default=None)
    if limit is None or (element_size == 8 and width > _FLOAT64_WIDTH):
        return ForwardShape(1, 1024 if element_size == 8 else 2048, 8)
    rows, block, warps = _FORWARD[limit][rms]
    return ForwardShape(*_narrowed(rows, block, width), warps)


@functools.lru_cache(maxsize=None)
def backward_shape(width: int, element_size: int, rms: bool, from_output: bool, device: torch.device) -> BackwardShape:
    limit = min((limit for limit in _BACKWARD if limit >= width), default=None)
    widest = _FLOAT64_WIDTH if element_size == 8 else 16384 if element_size == 2 and not from_output else 8192
    if limit is None or width > widest or (width > 8192 and width % 8):  # narrow loads take more registers
        shape = BackwardShape(1, 1024 if element_size == 8 else 2048, 4, 3, 4)
    else:
        shape = BackwardShape(*_BACKWARD[limit][rms])
    if from_output and not rms:  # the bias takes registers too, and fewer threads may each have more of them
        shape = shape._replace(warps=min(shape.warps, 8))
    rows, block = _narrowed(shape.rows, shape.block, width)
    room = shared_memory(device) // shape.programs_per_processor - 8192  # the reductions need some too
    stages = min(shape.stages, 1 + room // ((2 * rows + (block > 8192)) * block * element_size))
    return shape._replace(rows=rows, block=block, stages=stages)
