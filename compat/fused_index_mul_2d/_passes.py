"""The passes as separate functions, which write into their leading arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.contrib.index_mul_2d import _formulas as formulas
from apex.contrib.index_mul_2d._checks import check_arguments, check_like


def forward_into(out: Tensor, in1: Tensor, in2: Tensor, idx: Tensor) -> None:
    check_arguments(in1, in2, idx)
    check_like(in2, out=out)
    with torch.no_grad():
        out.copy_(formulas.forward(in1, in2, idx.long()))


def backward_into(d_in1: Tensor, d_in2: Tensor, dy: Tensor, in1: Tensor, in2: Tensor, idx: Tensor) -> None:
    """Adds to `d_in1` and overwrites `d_in2`."""
    check_arguments(in1, in2, idx)
    check_like(in1, d_in1=d_in1)
    check_like(in2, d_in2=d_in2, dy=dy)
    with torch.no_grad():
        in1_grad, in2_grad = formulas.backward(dy, in1, in2, idx.long())
        d_in1.copy_(in1_grad + d_in1)
        d_in2.copy_(in2_grad)


def double_backward_into(
    d_dy: Tensor, d_in1: Tensor, d_in2: Tensor, dy: Tensor, gg1: Tensor, gg2: Tensor, in1: Tensor, in2: Tensor,
    idx: Tensor,
) -> None:  # fmt: skip
    """Adds to `d_in1`, and overwrites `d_dy` and `d_in2`."""
    check_arguments(in1, in2, idx)
    check_like(in1, d_in1=d_in1, gg1=gg1)
    check_like(in2, d_dy=d_dy, d_in2=d_in2, dy=dy, gg2=gg2)
    with torch.no_grad():
        grad_grad, in1_grad, in2_grad = formulas.double_backward(dy, gg1, gg2, in1, in2, idx.long())
        d_dy.copy_(grad_grad)
        d_in1.copy_(in1_grad + d_in1)
        d_in2.copy_(in2_grad)
