"""Gated activations as a kernel."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from apogee._ops.define import Results, Run
from apogee._ops.launching import allocator, copying, divide_up, launcher, real_of, rows_of, variant, vector_width
from apogee._runtime.gpu import Gpu, Source

_THREADS, _PARTS = 128, 2  # the latter is each thread's accesses of each operand


def _launcher(
    gpu: Gpu, dy: Tensor | None, gate: Tensor, up: Tensor | None, activation: int, stores_output: bool
) -> tuple[Callable[..., None], tuple[int, ...], list[bool]]:
    """The launch, the output's shape, and which of dy, gate and up must be copied."""
    whole = gate.shape[-1]
    width, layouts = (
        whole // 2 if up is None else whole,
        [rows_of(gate, whole), rows_of(gate if up is None else up, whole)],
    )
    layouts.append(rows_of(dy, width))
    strides, count = [*(layout.stride for layout in layouts), whole], gate.numel() // whole * width
    has_rows = set(strides) != {width}
    vector = vector_width([gate.dtype], *([width, *strides] if has_rows else [count]))
    header = variant(
        Real=real_of(gate), T=gate.dtype, Counter=torch.int32 if count // vector < 2**30 else torch.int64,
        VECTOR=vector, THREADS=_THREADS, PARTS=_PARTS, ACTIVATION=activation, HAS_ROWS=has_rows,
        BACKWARD=dy is not None, STORES_OUTPUT=stores_output,
    )  # fmt: skip
    source, blocks = Source("_ops/gated/kernel.cu", header), divide_up(count // vector, _THREADS * _PARTS)
    numbers = (count // vector, width // vector, *strides, width if up is None else 0)
    launch = launcher(gpu, gate.device, source, "gated", blocks, _THREADS, *numbers)
    return (
        launch,
        (*gate.shape[:-1], width),
        [layouts[2].copies, layouts[0].copies, up is not None and layouts[1].copies],
    )


def plan_forward(gpu: Gpu, gate: Tensor, up: Tensor | None, activation: int) -> Run:
    launch, shape, copies = _launcher(gpu, None, gate, up, activation, True)
    new_y = allocator(shape, gate.dtype, gate.device)

    def run(gate: Tensor, up: Tensor | None) -> Results:
        y = new_y()
        launch(gate, gate if up is None else up, None, y, None, None)
        return (y,)

    return copying(run, *copies[1:])


def plan_backward(gpu: Gpu, dy: Tensor, gate: Tensor, up: Tensor | None, activation: int, recomputes: bool) -> Run:
    launch, shape, copies = _launcher(gpu, dy, gate, up, activation, recomputes)
    new_y, new_gradient = (allocator(each, gate.dtype, gate.device) for each in (shape, gate.shape))

    def run(dy: Tensor, gate: Tensor, up: Tensor | None) -> Results:
        dgate, y = new_gradient(), new_y() if recomputes else None
        dup = None if up is None else new_gradient()
        launch(gate, gate if up is None else up, dy, y, dgate, dgate if dup is None else dup)
        return dgate, dup, y

    return copying(run, *copies)
