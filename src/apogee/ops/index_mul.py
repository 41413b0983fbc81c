"""in1[idx1] * in2 on torch's operators. It saves no gathered copy, and sums 16-bit gradients in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import FLOATS
from apogee.ops.routes import EAGER, route
from apogee.portable import index_mul as portable


def check_arguments(in1: Tensor, in2: Tensor, idx1: Tensor, length_error: type[Exception] = RuntimeError) -> None:
    for name, tensor, rank in (("in1", in1, 2), ("in2", in2, 2), ("idx1", idx1, 1)):
        if tensor.dim() != rank or tensor.device != in1.device:
            raise RuntimeError(f"{name} must be {rank}-D and on {in1.device}, not {tensor.dim()}-D on {tensor.device}.")
    if idx1.shape[0] != in2.shape[0]:
        raise length_error(f"idx1 has {idx1.shape[0]} indices, but in2 has {in2.shape[0]} rows.")
    if in1.dtype not in FLOATS or in2.dtype != in1.dtype:
        raise RuntimeError(f"in1 and in2 must share a float dtype, not be {in1.dtype} and {in2.dtype}.")
    if in2.shape[1] != in1.shape[1]:
        raise RuntimeError(f"in2 has {in2.shape[1]} columns, but in1 has {in1.shape[1]}.")
    if idx1.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"idx1 must be int64 or int32, not {idx1.dtype}.")


def _check_like(model: Tensor, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != model.shape or tensor.dtype != model.dtype or tensor.device != model.device:
            raise RuntimeError(
                f"{name} must be {tuple(model.shape)}, {model.dtype}, on {model.device}, "
                f"not {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}."
            )


class IndexMul2d_(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
        check_arguments(in1, in2, idx1, AssertionError)
        ctx.save_for_backward(in1, in2, idx1)
        return portable.forward(in1, in2, idx1.long())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        in1, in2, idx1 = ctx.saved_tensors
        in1_grad, in2_grad = portable.backward(grads[0], in1, in2, idx1.long())
        return in1_grad.to(in1.dtype), in2_grad, None


class IndexMul2dBackward_(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in1: Tensor, in2: Tensor, idx1: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        check_arguments(in1, in2, idx1, AssertionError)
        _check_like(in2, grad_out=grad_out)
        ctx.save_for_backward(in1, in2, idx1, grad_out)
        in1_grad, in2_grad = portable.backward(grad_out, in1, in2, idx1.long())
        # Under torch.compile, some versions lose the gradient of a result that ends in a cast to its own dtype.
        return in1_grad.to(in1.dtype, copy=True), in2_grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        in1, in2, idx1, grad_out = ctx.saved_tensors
        grad_grad, in1_grad, in2_grad = portable.double_backward(grad_out, grads[0], grads[1], in1, in2, idx1.long())
        return in1_grad.to(in1.dtype), in2_grad, None, grad_grad


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """in1[idx1] * in2, for in1 of shape (M, F), in2 of shape (N, F) and N indices, which may repeat."""
    if route(in1, in2, idx1) == EAGER:
        return IndexMul2d_.apply(in1, in2, idx1)
    check_arguments(in1, in2, idx1, AssertionError)
    return portable.forward(portable.widen(in1), in2, idx1.long()).to(in2.dtype)


def forward_into(out: Tensor, in1: Tensor, in2: Tensor, idx: Tensor) -> None:
    check_arguments(in1, in2, idx)
    _check_like(in2, out=out)
    with torch.no_grad():
        out.copy_(portable.forward(in1, in2, idx.long()))


def backward_into(d_in1: Tensor, d_in2: Tensor, dy: Tensor, in1: Tensor, in2: Tensor, idx: Tensor) -> None:
    """Adds to `d_in1` and overwrites `d_in2`."""
    check_arguments(in1, in2, idx)
    _check_like(in1, d_in1=d_in1)
    _check_like(in2, d_in2=d_in2, dy=dy)
    with torch.no_grad():
        in1_grad, in2_grad = portable.backward(dy, in1, in2, idx.long())
        d_in1.copy_(in1_grad + d_in1)
        d_in2.copy_(in2_grad)


def double_backward_into(
    d_dy: Tensor, d_in1: Tensor, d_in2: Tensor, dy: Tensor, gg1: Tensor, gg2: Tensor, in1: Tensor, in2: Tensor,
    idx: Tensor,
) -> None:  # fmt: skip
    """Adds to `d_in1`, and overwrites `d_dy` and `d_in2`."""
    check_arguments(in1, in2, idx)
    _check_like(in1, d_in1=d_in1, gg1=gg1)
    _check_like(in2, d_dy=d_dy, d_in2=d_in2, dy=dy, gg2=gg2)
    with torch.no_grad():
        grad_grad, in1_grad, in2_grad = portable.double_backward(dy, gg1, gg2, in1, in2, idx.long())
        d_dy.copy_(grad_grad)
        d_in1.copy_(in1_grad + d_in1)
        d_in2.copy_(in2_grad)
