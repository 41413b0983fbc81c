"""The transducer's joint, on torch's operators. `offsets` is None unless the result is packed into `rows` rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex.contrib.transducer import _joint_formula as formula
from apogee._ops.define import can_read
from apogee._ops.transducer.checks import check, check_offsets, check_range
from apogee._runtime.tensors import compute_dtype, is_plain
from apogee._runtime.versions import is_compiling, is_tracing, is_transforming


def _check_samples(
    f_len: Tensor, g_len: Tensor, offsets: Tensor | None, rows: int, cells: tuple[int, ...], device: torch.device
) -> None:
    given = (
        {"f_len": f_len, "g_len": g_len} if offsets is None else dict(f_len=f_len, g_len=g_len, batch_offset=offsets)
    )
    for name, tensor in given.items():
        check(name, tensor, cells[:1], device, integer=True)
    if offsets is not None and min(rows, *cells) < 1:
        raise RuntimeError(f"Packing needs a packed_batch and (B, T, U) of at least 1, not {rows} and {cells}.")
    if all([can_read(each) for each in given.values()]):  # noqa: C419
        check_range("f_len", f_len, 0, cells[1])
        check_range("g_len", g_len, 0, cells[2])
        if offsets is not None:
            check_offsets(f_len.long() * g_len.long(), offsets, rows)


def arguments(
    f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, offsets: Tensor | None, rows: Any, relu: bool,
    dropout: float | None,
) -> tuple[Any, ...]:  # fmt: skip
    """The checked arguments of the functions here. `dropout` is a probability, or None for no dropout."""
    check("f", f, ("B", "T", "H"), f.device)
    check("g", g, (f.shape[0], "U", f.shape[2]), f.device)
    if g.dtype != f.dtype:
        raise RuntimeError(f"g is {g.dtype}, but f is {f.dtype}.")
    if dropout is not None and not 0 <= dropout <= 1:
        raise ValueError(f"dropout_prob must be between 0 and 1, not {dropout}.")
    rows = 0 if offsets is None else int(rows) if isinstance(rows, Tensor) else rows
    _check_samples(f_len, g_len, offsets, rows, (f.shape[0], f.shape[1], g.shape[1]), f.device)
    return f, g, f_len, g_len, offsets, rows, bool(relu), None if dropout is None else float(dropout)


def forward(*args: Any) -> tuple[Tensor, Tensor | None]:
    """What `transducer_joint` gives, with no autograd graph."""
    with torch.no_grad():
        return formula.forward(*args, args[0].dtype)  # type: ignore[call-arg]


def forward_and_save(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
    f, g, f_len, g_len, offsets, _, _, dropout = args
    h, blocked = forward(*args)
    ctx.save_for_backward(blocked, f_len, g_len, offsets)
    ctx.options = (f.shape[1], g.shape[1], formula.dropout_scale(dropout or 0.0))
    # Under torch.compile, some versions lose the gradient of a result that was last written in place.
    return h.clone() if is_compiling() else h, blocked


def backward_from_saved(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return formula.backward(grad, *ctx.saved_tensors, *ctx.options)


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        return forward_and_save(ctx, *args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (None,) * 8 if grads[0] is None else backward_from_saved(ctx, grads[0]) + (None,) * 6


def transducer_joint(f: Tensor, g: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
    """The result, and with ReLU or dropout the elements that did not pass. The arguments come from `arguments`."""
    if not (is_compiling() or is_tracing() or is_transforming()) and is_plain(f) and is_plain(g):
        return _Joint.apply(f, g, *args)
    wide = compute_dtype([f.dtype])  # so that autograd sums in it
    return formula.forward(f.to(wide), g.to(wide), *args, f.dtype)  # type: ignore[call-arg]


def as_mask(blocked: Tensor) -> Tensor:
    """Apex's form: bytes, with 1 where an element passed."""
    return (~blocked).to(torch.uint8)


def backward_from_mask(
    grad: Tensor, mask: Tensor | None, f_len: Tensor, g_len: Tensor, offsets: Tensor | None, frames: int,
    positions: int, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    cells = (f_len.numel(), frames, positions)
    check("grad", grad, (*cells, "H") if offsets is None else ("cells", "H"), grad.device)
    if mask is not None and (mask.shape != grad.shape or mask.device != grad.device):
        raise RuntimeError(f"mask must have shape {tuple(grad.shape)} and be on {grad.device}, as the gradient does.")
    _check_samples(f_len, g_len, offsets, grad.shape[0], cells, grad.device)
    blocked = None if mask is None else mask == 0
    with torch.no_grad():
        return formula.backward(grad, blocked, f_len, g_len, offsets, frames, positions, scale)
