"""in1[idx1] * in2 on torch's operators. It saves no gathered copy, and sums 16-bit gradients in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex.contrib.index_mul_2d import _checks, _formulas
from apogee._ops import define as _define


class IndexMul2d_(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
        _checks.check_arguments(in1, in2, idx1, AssertionError)
        ctx.save_for_backward(in1, in2, idx1)
        return _formulas.forward(in1, in2, idx1.long())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        in1, in2, idx1 = ctx.saved_tensors
        in1_grad, in2_grad = _formulas.backward(grads[0], in1, in2, idx1.long())
        return in1_grad.to(in1.dtype), in2_grad, None


class IndexMul2dBackward_(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in1: Tensor, in2: Tensor, idx1: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        _checks.check_arguments(in1, in2, idx1, AssertionError)
        _checks.check_like(in2, grad_out=grad_out)
        ctx.save_for_backward(in1, in2, idx1, grad_out)
        in1_grad, in2_grad = _formulas.backward(grad_out, in1, in2, idx1.long())
        # Under torch.compile, some versions lose the gradient of a result that ends in a cast to its own dtype.
        return in1_grad.to(in1.dtype, copy=True), in2_grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        in1, in2, idx1, grad_out = ctx.saved_tensors
        grad_grad, in1_grad, in2_grad = _formulas.double_backward(grad_out, grads[0], grads[1], in1, in2, idx1.long())
        return in1_grad.to(in1.dtype), in2_grad, None, grad_grad


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """in1[idx1] * in2, for in1 of shape (M, F), in2 of shape (N, F) and N indices, which may repeat."""
    if _define.is_eager(in1, in2, idx1):
        return IndexMul2d_.apply(in1, in2, idx1)
    _checks.check_arguments(in1, in2, idx1, AssertionError)
    return _formulas.forward(_formulas.widen(in1), in2, idx1.long()).to(in2.dtype)


index_mul_2d_backward = IndexMul2dBackward_.apply
