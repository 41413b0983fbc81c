"""The transducer loss. `offsets` is None unless `x` is packed, and `frames` is the lattice's height."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import HAS_CUSTOM_OPS, is_compiling, is_exporting, is_transforming
from apogee.ops import dispatch
from apogee.ops.routes import EAGER, PLAIN, REGISTERED, route
from apogee.ops.transducer_checks import check, check_offsets, check_range, is_readable
from apogee.portable import transducer as portable


def _check_shapes(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, frames: int, blank: int
) -> None:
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
    if not 0 <= blank < x.shape[-1]:
        raise RuntimeError(f"blank_idx is {blank}, but x has {x.shape[-1]} classes.")


def _check_values(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, frames: int, *unused: Any
) -> None:
    if is_readable(*_tensors(label, f_len, y_len, offsets)):
        check_range("f_len", f_len, 1, frames)
        check_range("y_len", y_len, 0, label.shape[1])
        check_range("label", label[torch.arange(label.shape[1], device="cpu") < y_len[:, None]], 0, x.shape[-1] - 1)
        if offsets is not None:
            check_offsets(f_len.long() * (y_len.long() + 1), offsets, x.shape[0])


def _tensors(*args: Any) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor)]


def _run(function: Any, *args: Any) -> Tensor:
    return dispatch.choose(function, *_tensors(*args))(*args)


def _call(function: Any, *args: Any) -> Tensor:
    return function(*args)


def _route(*args: Any) -> str:
    tensors = _tensors(*args)
    ordinary = all([type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors])  # noqa: C419
    if HAS_CUSTOM_OPS and is_compiling() and ordinary and not is_exporting() and not is_transforming():
        return REGISTERED  # on every device, or the compiler would unroll the loop over the lattice
    return route(*tensors)


def _lattice(run: Any, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    _check_values(x, *args)
    edges = run(portable.edge_scores, x, *args)
    return edges, run(portable.path_sums, edges, *args[1:4], x.shape[0])


def _lattice_operator(*args: Any) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        return _lattice(_run, *args)


def _gradient_operator(*args: Any) -> Tensor:
    return _run(portable.gradient, *args)


def _lattice_shapes(x: Tensor, label: Tensor, f_len: Any, y_len: Any, offsets: Any, frames: int, *unused: Any) -> Any:
    cells, dtype = (label.shape[0], frames, label.shape[1] + 1), compute_dtype([x.dtype])
    return x.new_empty((4, *cells), dtype=dtype), x.new_empty((2, *cells), dtype=dtype)


if HAS_CUSTOM_OPS:
    _SAMPLES = "Tensor label, Tensor f_len, Tensor y_len, Tensor? offsets"
    torch.library.custom_op(
        "apogee::transducer_lattice",
        _lattice_operator,
        mutates_args=(),
        schema=f"(Tensor x, {_SAMPLES}, SymInt frames, SymInt blank, bool raw) -> (Tensor, Tensor)",
    ).register_fake(_lattice_shapes)
    torch.library.custom_op(
        "apogee::transducer_gradient",
        _gradient_operator,
        mutates_args=(),
        schema=f"(Tensor grad, Tensor x, Tensor edges, Tensor sums, {_SAMPLES}, SymInt blank, bool softmax) -> Tensor",
    ).register_fake(lambda grad, x, *unused: x.new_empty(x.shape))


def _routed_lattice(*args: Any) -> tuple[Tensor, Tensor]:
    chosen = _route(*args)
    if chosen in (EAGER, PLAIN):
        return _lattice(_run if chosen == EAGER else _call, *args)
    return torch.ops.apogee.transducer_lattice(*args)


def _routed_gradient(*args: Any) -> Tensor:
    chosen = _route(*args)
    if chosen in (EAGER, PLAIN):
        return (_run if chosen == EAGER else _call)(portable.gradient, *args)
    return torch.ops.apogee.transducer_gradient(*args)


def _loss(sums: Tensor, dtype: torch.dtype) -> Tensor:
    return -sums[1, :, 0, 0].to(dtype)


def forward_and_save(ctx: Any, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """The forward of an autograd Function, with the arguments and results of `transducer_loss`."""
    edges, sums = _routed_lattice(x, *args, True)
    ctx.save_for_backward(x, edges, sums, *args[:4])
    ctx.blank = args[5]
    return _loss(sums, x.dtype), sums


def backward_from_saved(ctx: Any, grad: Tensor) -> Tensor:
    x, edges, sums, *samples = ctx.saved_tensors
    if torch.is_grad_enabled():  # only under create_graph=True, where the lattice must depend on x
        edges, sums = _lattice(_call, x, *samples, edges.shape[2], ctx.blank, True)
        return _call(portable.gradient, grad, x, edges, sums, *samples, ctx.blank, True)
    return _routed_gradient(grad, x, edges, sums, *samples, ctx.blank, True)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, label: Any, f_len: Any, y_len: Any, offsets: Any, frames: int, blank: int) -> Any:
        loss, sums = forward_and_save(ctx, x, label, f_len, y_len, offsets, frames, blank)
        ctx.mark_non_differentiable(sums)
        return loss, sums

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return backward_from_saved(ctx, grads[0]), None, None, None, None, None, None


def arguments(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, max_f_len: Any, blank: Any
) -> tuple[Any, ...]:
    """The checked arguments of the functions here. `max_f_len` counts only for packed input."""
    frames = max_f_len if offsets is not None else x.shape[1] if x.dim() > 1 else 0
    frames, blank = [int(number) if isinstance(number, (Tensor, Integral)) else number for number in (frames, blank)]
    _check_shapes(x, label, f_len, y_len, offsets, frames, blank)
    return x, label, f_len, y_len, offsets, frames, blank


def transducer_loss(*args: Any) -> tuple[Tensor, Tensor]:
    """Each sample's loss from logits, and alpha stacked on beta. `args` come from `arguments`."""
    if _route(*args) != PLAIN:
        return _Loss.apply(*args)
    sums = _lattice(_call, *args, True)[1]
    return _loss(sums, args[0].dtype), sums.detach()


def forward_from_log_probabilities(*args: Any) -> list[Tensor]:
    """alpha, beta and the loss, with no autograd graph."""
    with torch.no_grad():
        sums = _routed_lattice(*args, False)[1]
        return [sums[0], sums[1], _loss(sums, args[0].dtype)]


def backward_from_log_probabilities(grad: Tensor, alpha: Tensor, beta: Tensor, to_logits: bool, *args: Any) -> Tensor:
    x, label, f_len, y_len, offsets, frames, blank = args
    check("loss_grad", grad, (label.shape[0],), x.device)
    for name, tensor in (("alpha", alpha), ("beta", beta)):
        check(name, tensor, (label.shape[0], frames, label.shape[1] + 1), x.device)
    _check_values(*args)
    with torch.no_grad():
        edges = _run(portable.edge_scores, *args, False)
        sums = torch.stack([alpha, beta]).to(edges.dtype)
        return _run(portable.gradient, grad, x, edges, sums, label, f_len, y_len, offsets, blank, to_logits)
