"""The last stage of a parameter's gradient: adding up the blocks' partial rows, in a fixed order."""

from __future__ import annotations

from typing import Callable

import torch

from apogee._ops.launching import divide_up, launcher, variant
from apogee._runtime.gpu import Gpu, Source

_THREADS = 256  # as in kernel.cu


def plan_column_sums(
    gpu: Gpu, device: torch.device, real: torch.dtype, count: int, width: int, *dtypes: torch.dtype
) -> Callable[..., None]:
    """A launch for (partials, first, second): it sums [1 or 2, count, width] over `count` into vectors of `dtypes`."""
    columns = 32 if width * len(dtypes) >= 4096 else 8  # fewer, so that there are blocks enough
    header = variant(Real=real, First=dtypes[0], Second=dtypes[-1], COLUMNS=columns)
    blocks = len(dtypes) * divide_up(width, columns)
    return launcher(gpu, device, Source("_ops/column_sums/kernel.cu", header), "add_up", blocks, _THREADS, count, width)
