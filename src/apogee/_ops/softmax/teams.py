"""How the rows of a softmax are dealt to teams of threads, for the kernels that include weights.cuh."""

from __future__ import annotations

from typing import Any, Callable, Tuple

import torch
from torch import Tensor

from apogee._ops.launching import WARP, divide_up, launcher, power_of_two, variant
from apogee._runtime.gpu import Gpu, Source

Shape = Tuple[int, int]  # the threads of a team, and the chunks of each

WIDEST_ROW = 2**30  # the kernels count columns in 32 bits


def team_shape(chunks: int, chunk_bytes: int) -> Shape:
    """64 bytes for each thread keep memory busy. A team reads at least 8 chunks side by side."""
    chunks, most_parts = power_of_two(chunks), min(64 // chunk_bytes, 16)
    team = min(max(chunks // most_parts, min(chunks, 8)), 512)
    return team, min(chunks // team, most_parts)


def divisor(size: int) -> tuple[int, int, int]:
    """The fields of a Divisor. Its quotients are exact below 2^31."""
    shift = 31 + (size - 1).bit_length()
    return size, divide_up(1 << shift, size), shift


def team_launcher(
    gpu: Gpu, x: Tensor, rows: int, vector: int, shape: Shape, path: str, name: str, *numbers: int | float, **names: Any
) -> Callable[..., None]:
    """A launch with `rows` teams, for rows like those of `x`. The `names` join the variant."""
    team, parts = shape
    threads = team if team > WARP else 4 * WARP
    header = variant(
        T=x.dtype, Counter=torch.int32 if rows < 2**31 - 4 * WARP else torch.int64, THREADS=threads, TEAM=team,
        PARTS=parts, VECTOR=vector, LOOPS=team * parts * vector < x.shape[-1], **names,
    )  # fmt: skip
    return launcher(gpu, x.device, Source(path, header), name, divide_up(rows, threads // team), threads, *numbers)
