"""in1[index] * in2 and its first two derivatives, all differentiable. Indices follow torch's rules."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype([tensor.dtype]))


def _sum_by_index(terms: Tensor, index: Tensor, rows: int) -> Tensor:
    """Each device gets the operator that adds in a fixed order there."""
    total = terms.new_zeros((rows, terms.shape[1]))
    if terms.is_cuda:
        return total.index_put((index,), terms, accumulate=True)
    return total.index_add(0, torch.where(index < 0, index + rows, index), terms)


def forward(in1: Tensor, in2: Tensor, index: Tensor) -> Tensor:
    return in1[index] * in2


def backward(grad: Tensor, in1: Tensor, in2: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of in1, which is left in the precision of its sums, and of in2."""
    table = widen(in1) if torch.is_grad_enabled() else in1  # the next derivative sums over repeats too
    in2_grad = (table[index] * grad).to(in2.dtype)
    return _sum_by_index(widen(grad) * in2, index, in1.shape[0]), in2_grad


def double_backward(
    grad: Tensor, in1_direction: Tensor, in2_direction: Tensor, in1: Tensor, in2: Tensor, index: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `backward`'s grad, in1 and in2, given those of its two results."""
    grad_grad = forward(widen(in1_direction), in2, index) + forward(widen(in1), in2_direction, index)
    return (grad_grad.to(grad.dtype), *backward(grad, in1_direction, in2_direction, index))
