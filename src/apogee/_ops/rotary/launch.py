"""Rotary embedding as a kernel."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.define import Results, Run
from apogee._ops.launching import (
    allocator,
    copying,
    dense_strides,
    divide_up,
    is_aligned,
    launcher,
    real_of,
    variant,
    vector_width,
)
from apogee._ops.rotary import reference
from apogee._runtime.gpu import Gpu, Source

_THREADS = 128  # as in kernel.cu
_NO_TENSOR = (0,) * 7


def shape_for(heads: Sequence[int]) -> tuple[int, int]:
    """How many heads a thread turns with one reading of the tables, and how many lie side by side in a warp."""
    return (4, 2) if min(heads) >= 8 else (2, 2) if min(heads) >= 4 else (1, 1)


def _copies(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.stride(3) != 1 or not is_aligned(tensor))


def _strides(tensor: Tensor, dims: Sequence[int]) -> list[int]:
    strides = dense_strides(tensor.shape) if _copies(tensor) else tensor.stride()
    return [0 if tensor.shape[dim] == 1 else strides[dim] for dim in dims]


def plan(
    gpu: Gpu, first: Tensor, second: Tensor | None, cos: Tensor, sin: Tensor, bounds: Tensor | None,
    parts: int, order: Sequence[int], adjoint: bool,
) -> Run:  # fmt: skip
    tensors = [first] if second is None else [first, second]
    if cos.numel() == 0 or tensors[-1].numel() == 0:
        return lambda *given: reference.rotate(*given, parts, order, adjoint)
    # The heads are the dimension in which the tensors differ, or else the last that the tables do not have.
    shared = [dim for dim in (2, 1, 0) if cos.shape[dim] == 1 and (dim or bounds is None)]
    heads = max(shared, key=lambda dim: first.shape[dim] != tensors[-1].shape[dim])
    dims = [*sorted({0, 1, 2} - {heads}, key=list(order if bounds is None else range(3)).index), heads]
    features, half = first.shape[3], cos.shape[3] // (2 * parts)
    strides = [_strides(each, dims) for each in (*tensors, cos, sin)]
    vector = vector_width([first.dtype], features, half, *(step for each in strides for step in each))
    per_thread, side_by_side = shape_for([each.shape[heads] for each in tensors])
    groups = [divide_up(each.shape[heads], per_thread * side_by_side) for each in tensors]
    outer, inner = (first.shape[dim] for dim in dims[:2])
    threads = outer * inner * sum(groups) * side_by_side * (features - parts * half) // vector
    header = variant(
        Real=real_of(first), T=first.dtype, Table=cos.dtype, Bound=torch.int64 if bounds is None else bounds.dtype,
        Counter=torch.int32 if threads < 2**31 - _THREADS else torch.int64, FEATURES=features, PARTS=parts, HALF=half,
        VECTOR=vector, HEADS=per_thread, HEAD_LANES=side_by_side, PACKED=bounds is not None, ADJOINT=adjoint,
    )  # fmt: skip
    layouts = [(each.shape, dense_strides(each.shape, (*order, 3))) for each in tensors]
    described = [(shape[heads], *own, *(out[dim] for dim in dims)) for (shape, out), own in zip(layouts, strides)]
    launch = launcher(
        gpu, first.device, Source("_ops/rotary/kernel.cu", header), "rotate", divide_up(threads, _THREADS), _THREADS,
        *described[0], *(_NO_TENSOR if second is None else described[1]), outer, inner, groups[0], sum(groups),
        *strides[-2][:2], *strides[-1][:2], len(cos), 0 if bounds is None else len(bounds),
    )  # fmt: skip
    new_results = [allocator(shape, first.dtype, first.device, steps) for shape, steps in layouts]

    def run(first: Tensor, second: Tensor | None, *others: Any) -> Results:
        first_out, second_out = new_results[0](), None if second is None else new_results[1]()
        launch(first, second, first_out, second_out, *others)
        return first_out, second_out

    return copying(run, *map(_copies, (first, second, cos, sin)), bounds is not None and not bounds.is_contiguous())
