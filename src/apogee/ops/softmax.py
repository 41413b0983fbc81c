"""Scaled softmax of attention scores: plain, masked or causal."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import FLOATS
from apogee._runtime.versions import HAS_CUSTOM_OPS, is_compiling
from apogee.ops import dispatch
from apogee.ops.routes import EAGER, PLAIN, route
from apogee.portable import softmax as portable


def _check_scores(name: str, x: Tensor, causal: bool) -> None:
    if x.dtype not in FLOATS:
        raise RuntimeError(f"Softmax's {name} must be float16, bfloat16, float32 or float64, not {x.dtype}.")
    if x.dim() != (3 if causal else 4) or (causal and x.shape[1] != x.shape[2]):
        wanted = "[matrices, length, length]" if causal else "[batch, heads, queries, keys]"
        raise RuntimeError(f"Softmax's {name} must have shape {wanted}, not {list(x.shape)}.")


def _as_bytes(mask: Tensor, x: Tensor) -> Tensor:
    """The mask with four dimensions and one byte for each element."""
    if mask.dim() > 4 or any(size != 1 and size != full for size, full in zip(mask.shape[::-1], x.shape[::-1])):
        raise RuntimeError(f"Softmax's mask has shape {list(mask.shape)}, which does not expand to {list(x.shape)}.")
    if mask.device != x.device:
        raise RuntimeError(f"Softmax's mask is on {mask.device}, but its input is on {x.device}.")
    mask = mask if mask.dtype in (torch.bool, torch.uint8) else mask != 0
    return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]


def _number(scale: Any) -> Any:
    """A float, but for a tensor under torch.compile, which cannot read it."""
    if not isinstance(scale, Tensor):
        return float(scale)
    if scale.numel() != 1:
        raise RuntimeError(f"Softmax's scale must be one number, not a tensor of shape {list(scale.shape)}.")
    return scale.detach().reshape(()) if is_compiling() else float(scale.detach())


def _checked(x: Tensor, mask: Tensor | None, scale: Any, causal: bool) -> tuple[Any, ...]:
    _check_scores("input", x, causal)
    return x, None if mask is None else _as_bytes(mask, x), _number(scale), causal


def _route(x: Tensor, other: Tensor | None, scale: Any, causal: bool) -> str:
    return PLAIN if isinstance(scale, Tensor) or x.numel() == 0 else route(x, other)


def _forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    return dispatch.choose(portable.forward, x)(x, mask, scale, causal)


def _backward(dy: Tensor, p: Tensor, scale: float, causal: bool) -> Tensor:
    return dispatch.choose(portable.backward, dy, p)(dy, p, scale, causal)


def _routed_forward(*args: Any) -> Tensor:
    chosen = _route(*args)
    return (_forward if chosen == EAGER else portable.forward if chosen == PLAIN else torch.ops.apogee.softmax)(*args)


def _routed_backward(*args: Any) -> Tensor:
    chosen = PLAIN if torch.is_grad_enabled() else _route(*args)  # it is enabled only under create_graph=True
    if chosen == PLAIN:
        return portable.backward(*args)
    return _backward(*args) if chosen == EAGER else torch.ops.apogee.softmax_backward(*args)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    ctx.save_for_backward(output)
    ctx.scale, ctx.causal = inputs[2:]
    return output


def forward_and_save(ctx: Any, x: Tensor, mask: Tensor | None, scale: Any, causal: bool) -> Tensor:
    """The forward of an autograd Function whose backward calls `input_gradient`."""
    args = _checked(x, mask, scale, causal)
    return _save(ctx, args, _routed_forward(*args))


def input_gradient(ctx: Any, dy: Tensor) -> Tensor:
    return _routed_backward(dy, ctx.saved_tensors[0], ctx.scale, ctx.causal)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return _save(ctx, args, _forward(*args))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return input_gradient(ctx, grads[0]), None, None, None


def _result_shape(first: Tensor, *unused: Any) -> Tensor:
    return first.new_empty(first.shape)


if HAS_CUSTOM_OPS:
    _forward_op = torch.library.custom_op(
        "apogee::softmax",
        _forward,
        mutates_args=(),
        schema="(Tensor x, Tensor? mask, float scale, bool causal) -> Tensor",
    )
    _forward_op.register_fake(_result_shape)
    _forward_op.register_autograd(_Softmax.backward, setup_context=_save)
    torch.library.custom_op(
        "apogee::softmax_backward",
        _backward,
        mutates_args=(),
        schema="(Tensor dy, Tensor p, float scale, bool causal) -> Tensor",
    ).register_fake(_result_shape)


def softmax(x: Tensor, mask: Tensor | None, scale: Any, causal: bool) -> Tensor:
    """Differentiable. Causal scores are 3-D and take no mask; the others are 4-D."""
    args = _checked(x, mask, scale, causal)
    return _Softmax.apply(*args) if _route(*args) == EAGER else _routed_forward(*args)


def forward(x: Tensor, mask: Tensor | None, scale: Any, causal: bool) -> Tensor:
    """The probabilities, with no autograd graph."""
    with torch.no_grad():
        return _routed_forward(*_checked(x, mask, scale, causal))


def backward(dy: Tensor, p: Tensor, scale: Any, causal: bool) -> Tensor:
    """The gradient of the scores, with no autograd graph."""
    _check_scores("output_grads", dy, causal)
    _check_scores("softmax_results", p, causal)
    if dy.shape != p.shape or dy.device != p.device:
        raise RuntimeError(
            f"Softmax's output_grads ({list(dy.shape)}, {dy.device}) do not match "
            f"its softmax_results ({list(p.shape)}, {p.device})."
        )
    with torch.no_grad():
        return _routed_backward(dy, p, _number(scale), causal)
