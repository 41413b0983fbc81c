"""An activation's gradient with the bias's, as a kernel."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from apogee._ops.column_sums import plan_column_sums
from apogee._ops.dense.reference import GELU_CUBIC, GELU_LINEAR
from apogee._ops.launching import (
    WARP,
    allocator,
    dense_copy,
    divide_up,
    launcher,
    needs_copy,
    power_of_two,
    variant,
    vector_width,
)
from apogee._runtime.gpu import Gpu, Source
from apogee._runtime.tensors import compute_dtype, width_of


class Shape(NamedTuple):
    threads: int
    strip_bytes: int  # of a row, for each block
    depth: int  # rows that a thread has under way
    resident: int  # blocks on each multiprocessor, which bounds the registers
    splits_rows: bool  # among blocks, whose sums a second launch adds up


def shape_for(rows: int, width: int, is_double: bool) -> Shape:
    """A matrix that fits the cache takes one launch, in strips of one sector so that there are blocks enough."""
    if rows <= 4096 and rows * width <= 2**22:
        return Shape(512, 32, 4, 1, False)
    return Shape(256, 512, 2, 2 if is_double else 4, True)


@functools.lru_cache(maxsize=512)
def plan_gradients(
    gpu: Gpu, device: torch.device, dtype: torch.dtype, sizes: tuple[int, int], activation: int
) -> Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor]]:
    """A function of the gradient, what the activation kept, and whether the gradient is a fresh matrix of our own."""
    (rows, width), real = sizes, compute_dtype([dtype])
    shape, vector = shape_for(rows, width, real is torch.float64), vector_width([dtype], width)
    across = min(shape.strip_bytes // (vector * width_of(dtype)), power_of_two(width // vector), WARP)
    strips, tiles = divide_up(width, across * vector), divide_up(rows, shape.depth * shape.threads // across)
    workers = max(min(tiles, gpu.multiprocessors * shape.resident // strips), 1) if shape.splits_rows else 1
    tuning = dict(THREADS=shape.threads, ACROSS=across, VECTOR=vector, DEPTH=shape.depth, RESIDENT=shape.resident)
    source = Source("_ops/dense/kernel.cu", variant(T=dtype, Real=real, ACTIVATION=activation, **tuning))
    numbers = (rows, width, workers, GELU_LINEAR, GELU_CUBIC)
    differentiate = launcher(gpu, device, source, "differentiate", strips * workers, shape.threads, *numbers)
    add_up = plan_column_sums(gpu, device, real, workers, width, dtype) if workers > 1 else None
    new_dbias, new_partials = allocator([width], dtype, device), allocator([workers, width], real, device)

    def run(grad: Tensor, kept: Tensor, overwrites: bool) -> tuple[Tensor, Tensor]:
        if not overwrites and needs_copy(grad):
            grad, overwrites = dense_copy(grad), True
        out, dbias = grad if overwrites else torch.empty_like(grad), new_dbias()
        partials = None if add_up is None else new_partials()
        differentiate(grad, dense_copy(kept) if needs_copy(kept) else kept, out, dbias, partials)
        if add_up is not None:
            add_up(partials, dbias, None)
        return out, dbias

    return run
