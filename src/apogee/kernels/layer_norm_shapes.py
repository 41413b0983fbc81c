"""How the norm kernels are launched. The tables are the fastest of a sweep on an H200."""

import functools
from typing import NamedTuple

from apogee.kernels.sizing import power_of_two


class ForwardShape(NamedTuple):
    rows: int  # for each program
    block: int  # columns in registers; a wider row is read twice, the second time from the cache
    warps: int


class BackwardShape(NamedTuple):
    rows: int  # for each turn of a program's loop
    block: int  # columns for each program
    warps: int
    stages: int  # above 1, later rows are fetched into shared memory meanwhile
    programs_per_processor: int
    sums: int = 0
    hoist: bool = True


@functools.lru_cache(maxsize=None)
def forward_shape(width: int, element_size: int, rms: bool) -> ForwardShape:
    block = power_of_two(width)
    if block > (16384 if element_size < 8 else 4096):
        return ForwardShape(1, 2048, 8)
    return ForwardShape(max(1, 2048 // block), block, max(4, block // 1024))


@functools.lru_cache(maxsize=None)
def backward_shape(width: int, element_size: int, rms: bool, from_output: bool) -> BackwardShape:
    block = power_of_two(width)
    if block > (8192 if element_size < 8 else 2048):
        return BackwardShape(1, 1024, 4, 1, 8, 2)
    warps = max(4, block // 512)
    return BackwardShape(max(1, 1024 // block), block, warps, 1, 16 // warps)
