"""Rotary embedding of one tensor, or of queries and keys together. `reference` describes the arguments."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.checks import check_float
from apogee._ops.define import Pass, define_op
from apogee._ops.rotary import launch, reference


def _check(first: Tensor, second: Tensor | None, cos: Tensor, sin: Tensor, bounds: Any, parts: int, *rest: Any) -> None:
    tensors = [first] if second is None else [first, second]
    if first.dim() != 4 or tensors[-1].dim() != 4 or cos.dim() != 4:
        shapes = [list(each.shape) for each in (*tensors, cos)]
        raise RuntimeError(f"Rotary embedding takes tensors and tables of four dimensions, not {shapes}.")
    for name, tensor, shape in (("The input", first, first.shape), ("cos", cos, cos.shape), ("sin", sin, cos.shape)):
        check_float(name, tensor, shape, first.device)
    if sin.dtype != cos.dtype:
        raise RuntimeError(f"cos and sin differ: one is {cos.dtype}, and the other {sin.dtype}.")
    if cos.shape[3] % (2 * parts) != 0 or cos.shape[3] > first.shape[3]:
        raise RuntimeError(f"The tables must have an even width of at most {first.shape[3]}, not {cos.shape[3]}.")
    for tensor in tensors:
        for dim in range(0 if bounds is None else 1, 3):
            if cos.shape[dim] != 1 and cos.shape[dim] != tensor.shape[dim]:
                raise RuntimeError(f"Tables of shape {list(cos.shape)} do not broadcast to {list(tensor.shape)}.")
    if second is not None:
        differences = sum(1 if mine != theirs else 0 for mine, theirs in zip(first.shape, second.shape))
        if differences > 1 or (first.shape[3], first.dtype, first.device) != (
            second.shape[3],
            second.dtype,
            second.device,
        ):
            raise RuntimeError(
                f"The queries ({list(first.shape)}, {first.dtype}, {first.device}) and the keys "
                f"({list(second.shape)}, {second.dtype}, {second.device}) may differ only in their number of heads."
            )


def _backward(wanted: Sequence[bool], first: Tensor | None, second: Tensor | None, *args: Any) -> Any:
    """The map is linear, so every derivative is the map or its adjoint."""
    if first is None:
        return None, None if second is None else op(second, None, *args[:-1], not args[-1])[0], None, None, None
    return (*op(first, second, *args[:-1], not args[-1]), None, None, None)


op = define_op(
    Pass(
        "rotary",
        "(Tensor first, Tensor? second, Tensor cos, Tensor sin, Tensor? bounds, "
        "int parts, int[] order, bool adjoint) -> 2",
        reference.rotate,
        launch.plan,
        _check,
    ),
    _backward,
    outputs=2,
    keep=lambda first, second, cos, sin, bounds, *results: (cos, sin, bounds),
)


def rotate(first: Tensor, second: Tensor | None, cos: Tensor, sin: Tensor, *others: Any) -> Any:
    """Tables that are learned, or that no heads share, take the formula."""
    is_learned = (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled()
    if is_learned or (cos.dim() == 4 and cos.shape[2] != 1 and cos.shape[1] != 1 and cos.shape[0] != 1):
        return op.by_formula(first, second, cos, sin, *others)
    return op(first, second, cos, sin, *others)
