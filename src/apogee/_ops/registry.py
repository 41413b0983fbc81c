"""Passes as operators of torch.library, from torch 2.4. An operator cannot return None, so a blank stands for it."""

from __future__ import annotations

import contextvars
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apogee._runtime import versions

_BLANK = torch.int8  # no pass has a result of this dtype
is_differentiating = contextvars.ContextVar("is_differentiating", default=False)  # a registered operator
_library: Any = torch.library.Library("apogee", "FRAGMENT") if versions.HAS_CUSTOM_OPS else None


def _hashable(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(each) if isinstance(each, list) else each for each in args)


def _with_blanks(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        results = [args[0].new_empty(0, dtype=_BLANK) if each is None else each for each in function(*_hashable(args))]
        return results[0] if len(results) == 1 else tuple(results)

    return run


def _without_blanks(results: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if t.dtype == _BLANK else t for t in ([results] if isinstance(results, Tensor) else results))


def register(name: str, signature: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """The operator, or None on an older torch."""
    if _library is None:
        return None
    arguments, results = signature.split(" -> ")
    tags = (torch.Tag.pt2_compliant_tag,)
    _library.define(f"{name}{arguments} -> ({', '.join(['Tensor'] * int(results))})", tags=tags)
    _library.impl(name, versions.eager_only(_with_blanks(run)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"apogee::{name}", _with_blanks(shapes), lib=_library)
    return getattr(torch.ops.apogee, name).default


def register_autograd(
    operator: Any, tensors: int, outputs: int, save: Callable[..., Any], gradients: Callable[..., Any]
) -> None:
    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(ctx, inputs[:tensors], _without_blanks(output), _hashable(inputs[tensors:]))
        if not isinstance(output, Tensor):
            ctx.mark_non_differentiable(*output[outputs:])
            ctx.set_materialize_grads(False)

    def backward(ctx: Any, *grads: Any) -> Any:
        token = is_differentiating.set(True)
        try:
            found = gradients(ctx, grads[:outputs], tuple(ctx.needs_input_grad[:tensors]))
        finally:
            is_differentiating.reset(token)
        return (*found, *[None] * len(ctx.options))

    if operator is not None:
        torch.library.register_autograd(operator, backward, setup_context=setup, lib=_library)


def call(operator: Any, args: Sequence[Any]) -> tuple[Tensor | None, ...]:
    return _without_blanks(operator(*args))
