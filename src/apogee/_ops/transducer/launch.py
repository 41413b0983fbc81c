"""The transducer loss in three kernels. They read the logits twice, write the gradient once, and copy nothing."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apogee._ops.define import Results, Run
from apogee._ops.launching import copying, launcher, needs_copy, real_of, variant, vector_width
from apogee._ops.softmax.teams import Shape, divisor, team_launcher, team_shape
from apogee._runtime.gpu import Gpu, Source


def edges_shape(chunks: int, chunk_bytes: int) -> Shape:
    return team_shape(chunks, chunk_bytes)


def gradient_shape(chunks: int, chunk_bytes: int) -> Shape:
    return team_shape(chunks, chunk_bytes)


def strip_width() -> int:
    """The positions that one block walks through the frames at once."""
    return 128


def _batch_names(f_len: Tensor, y_len: Tensor, offsets: Tensor | None) -> dict[str, Any]:
    offset = torch.int64 if offsets is None else offsets.dtype
    return dict(FrameCount=f_len.dtype, LabelCount=y_len.dtype, Offset=offset, PACKED=offsets is not None)


def _has_gaps(*tensors: Tensor | None) -> list[bool]:
    return [tensor is not None and not tensor.is_contiguous() for tensor in tensors]


def _row_launcher(
    gpu: Gpu, x: Tensor, teams: int, shape_for: Callable[[int, int], Shape], path: str, name: str,
    cells: Sequence[int], *numbers: int, **names: Any,
) -> Callable[..., None]:  # fmt: skip
    classes = x.shape[-1]
    vector = vector_width([x.dtype], classes)
    shape, sizes = shape_for(classes // vector, vector * x.element_size()), (x.numel() // classes, *cells, classes)
    return team_launcher(gpu, x, teams, vector, shape, path, name, *sizes, *numbers, Real=real_of(x), **names)


def plan_edges(
    gpu: Gpu, x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None,
    frames: int, blank: int, raw: bool,
) -> Run:  # fmt: skip
    cells, real, device = torch.Size((len(label), frames, label.shape[1] + 1)), real_of(x), x.device
    launch = _row_launcher(
        gpu, x, cells.numel(), edges_shape, "_ops/transducer/edges.cu", "score_edges", cells, blank,
        *divisor(cells[1]), *divisor(cells[2]), Label=label.dtype, RAW=raw, **_batch_names(f_len, y_len, offsets),
    )  # fmt: skip

    def run(x: Tensor, label: Tensor, *batch: Tensor | None) -> Results:
        edges = torch.empty(4, *cells, dtype=real, device=device)
        launch(x, label, edges, *batch)
        return (edges,)

    return copying(run, needs_copy(x), *_has_gaps(label, f_len, y_len, offsets))


def plan_sums(gpu: Gpu, edges: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, rows: int) -> Run:
    cells, real, device, threads = edges.shape[1:], edges.dtype, edges.device, strip_width()
    header = variant(Real=real, THREADS=threads, **_batch_names(f_len, y_len, offsets))
    source = Source("_ops/transducer/lattice.cu", header)
    launch = launcher(gpu, device, source, "walk_lattice", 2 * cells[0], threads, rows, *cells)

    def run(edges: Tensor, *batch: Tensor | None) -> Results:
        sums = torch.zeros(2, *cells, dtype=real, device=device)
        launch(edges, sums, *batch)
        return (sums,)

    return copying(run, *_has_gaps(edges, f_len, y_len, offsets))


def plan_gradient(
    gpu: Gpu, x: Tensor, grad: Tensor, edges: Tensor, sums: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor,
    offsets: Tensor | None, blank: int, raw: bool,
) -> Run:  # fmt: skip
    shape, dtype, device = x.shape, x.dtype, x.device
    launch = _row_launcher(
        gpu, x, x.numel() // shape[-1], gradient_shape, "_ops/transducer/gradient.cu", "transducer_gradient",
        edges.shape[1:], blank, grad.stride(0),
        Grad=grad.dtype, Label=label.dtype, RAW=raw, **_batch_names(f_len, y_len, offsets),
    )  # fmt: skip

    def run(*tensors: Tensor | None) -> Results:
        slopes = torch.empty(shape, dtype=dtype, device=device)
        launch(*tensors[:5], slopes, *tensors[5:])
        return (slopes,)

    return copying(run, needs_copy(x), False, *_has_gaps(edges, sums, label, f_len, y_len, offsets))
