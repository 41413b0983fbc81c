"""The transducer loss. `offsets` is None unless `x` is packed, and `frames` is the lattice's height."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.define import Pass, can_read, define_op
from apogee._ops.softmax.teams import WIDEST_ROW
from apogee._ops.transducer import launch, reference
from apogee._ops.transducer.checks import check, check_offsets, check_range
from apogee._runtime.tensors import compute_dtype

_BATCH = "Tensor f_len, Tensor y_len, Tensor? offsets"
_LOGITS = f"(Tensor x, Tensor label, {_BATCH}, SymInt frames, SymInt blank, bool raw)"


def check_shapes(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, frames: int, blank: int,
    *unused: Any,
) -> None:  # fmt: skip
    if offsets is None:
        check("x", x, ("B", "T", "U", "V"), x.device)
        check("label", label, (x.shape[0], x.shape[2] - 1), x.device, integer=True)
    else:
        check("x", x, ("cells", "V"), x.device)
        check("label", label, ("B", "U - 1"), x.device, integer=True)
        if (x.shape[0] == 0) != (label.shape[0] == 0):
            raise RuntimeError(f"x has {x.shape[0]} rows, but label has {label.shape[0]} samples.")
    for name, tensor in (("f_len", f_len), ("y_len", y_len), ("batch_offset", offsets)):
        if tensor is not None:
            check(name, tensor, (label.shape[0],), x.device, integer=True)
    if frames < 1:
        raise RuntimeError(f"x and max_f_len must give at least one frame, not {frames}.")
    if max(frames, label.shape[1], x.shape[-1]) > WIDEST_ROW:
        raise RuntimeError(f"x may have up to 2^30 frames, labels and classes, not shape {tuple(x.shape)}.")
    if not 0 <= blank < x.shape[-1]:
        raise RuntimeError(f"blank_idx is {blank}, but x has {x.shape[-1]} classes.")


def check_values(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, frames: int, *unused: Any
) -> None:
    """Where they can be read. Elsewhere one that is out of range gives NaN."""
    if all([can_read(each) for each in (label, f_len, y_len, offsets) if each is not None]):  # noqa: C419
        check_range("f_len", f_len, 1, frames)
        check_range("y_len", y_len, 0, label.shape[1])
        check_range("label", label[torch.arange(label.shape[1], device="cpu") < y_len[:, None]], 0, x.shape[-1] - 1)
        if offsets is not None:
            check_offsets(f_len.long() * (y_len.long() + 1), offsets, x.shape[0])


def arguments(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, max_f_len: Any, blank: Any
) -> tuple[Any, ...]:
    """The op's arguments, but for `raw`. `max_f_len` counts only for packed input."""
    frames = max_f_len if offsets is not None else x.shape[1] if x.dim() > 1 else 0
    frames, blank = [int(number) if isinstance(number, (Tensor, Integral)) else number for number in (frames, blank)]
    return x, label, f_len, y_len, offsets, frames, blank


edge_scores = Pass("transducer_edges", f"{_LOGITS} -> 1", reference.edge_scores, launch.plan_edges)
_path_sums = Pass(
    "transducer_sums", f"(Tensor edges, {_BATCH}, SymInt rows) -> 1", reference.path_sums, launch.plan_sums
)
gradient = Pass(
    "transducer_gradient",
    f"(Tensor x, Tensor grad, Tensor edges, Tensor sums, Tensor label, {_BATCH}, SymInt blank, bool raw) -> 1",
    reference.gradient,
    launch.plan_gradient,
)


def _forward(x: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    check_values(x, *args)
    edges: Any = edge_scores(x, *args)[0]
    sums: Any = _path_sums(edges, *args[1:4], x.shape[0])[0]
    return -sums[1, :, 0, 0].to(x.dtype), sums, edges


def _shapes(x: Tensor, label: Tensor, f_len: Any, y_len: Any, offsets: Any, frames: int, *unused: Any) -> Any:
    cells, real = (label.shape[0], frames, label.shape[1] + 1), compute_dtype([x.dtype])
    return x.new_empty(cells[:1]), x.new_empty((2, *cells), dtype=real), x.new_empty((4, *cells), dtype=real)


def _backward(wanted: Sequence[bool], grad: Tensor, x: Tensor, *args: Any) -> Any:
    *samples, sums, edges, _, blank, raw = args
    return gradient(x, grad, edges, sums, *samples, blank, raw)[0], None, None, None, None


# Each sample's loss; alpha stacked on beta, and the edges, are its statistics. `x` holds logits if `raw`, or else
# log-probabilities. It is one operator on every device, or the compiler would unroll the loop over the lattice.
transducer_loss = define_op(
    Pass("transducer_loss", f"{_LOGITS} -> 3", _forward, None, check_shapes, _shapes), _backward
)
