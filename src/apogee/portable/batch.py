"""Arithmetic on several tensors at once, spelled like arithmetic on one."""

from __future__ import annotations

import math
from typing import Any, Union

import torch
from torch import Tensor

from apogee.runtime.rules import Scalar
from apogee.runtime.tensors import is_plain
from apogee.runtime.versions import TORCH

Operand = Union[Scalar, "Batch"]

# Elements in a batch. On a GPU this bounds the temporaries; on a CPU it keeps them in the cache.
CPU_BATCH, GPU_BATCH = 2**17, 2**24
_NORM_RUN = 256  # torch's CPU norm adds in a running sum, which is only accurate over a short run


class Batch:
    """Tensors of one dtype and device. With `foreach`, an operation is one call of torch's multi-tensor operator."""

    def __init__(self, tensors: list[Tensor], foreach: bool) -> None:
        self.tensors, self.foreach = tensors, foreach

    def map(self, name: str, *operands: Operand, **options: float) -> Batch:
        """Apply the Tensor method `name` to every tensor."""
        # A scalar of a wider dtype would cost a launch for each tensor, and would widen tensors of no dimensions.
        operands = tuple(x.to(self.tensors[0].dtype) if isinstance(x, Tensor) else x for x in operands)
        takes_tensors = name.startswith("mul") and TORCH >= (2, 2)
        if self.foreach and all(not isinstance(x, Tensor) or (takes_tensors and is_plain(x)) for x in operands):
            lists = [x.tensors if isinstance(x, Batch) else x for x in operands]
            results = getattr(torch, "_foreach_" + name)(self.tensors, *lists, **options)
        else:
            results = [
                getattr(tensor, name)(*(x.tensors[i] if isinstance(x, Batch) else x for x in operands), **options)
                for i, tensor in enumerate(self.tensors)
            ]
        return self if name.endswith("_") else Batch(list(results), self.foreach)

    def __mul__(self, other: Operand) -> Batch:
        return self.map("mul", other)

    def __truediv__(self, other: Batch) -> Batch:
        return self.map("div", other)

    def scaled(self, factor: Operand) -> Batch:
        """The product, which is this very batch if the factor is 1."""
        return self if factor_is(factor, 1) else self * factor

    def plus(self, other: Batch, alpha: Operand) -> Batch:
        """self + alpha * other, which is this very batch if alpha is 0."""
        if factor_is(alpha, 0):
            return self
        if isinstance(alpha, float) and self.foreach:
            return self.map("add", other, alpha=alpha)
        return (other * alpha).add_(self)  # in this order, self may be sparse

    def mul_(self, factor: Operand) -> Batch:
        return self if factor_is(factor, 1) else self.map("mul_", factor)

    def add_(self, other: Batch, alpha: Operand = 1.0) -> Batch:
        if not isinstance(alpha, float):
            return self.map("add_", other * alpha)
        return self.map("add_", other, alpha=alpha)

    def add_square_(self, other: Batch, alpha: Scalar) -> Batch:
        if not isinstance(alpha, float):
            return self.map("addcmul_", other * alpha, other)
        return self.map("addcmul_", other, other, value=alpha)

    def add_quotient_(self, top: Batch, bottom: Batch, alpha: Scalar) -> Batch:
        if not isinstance(alpha, float):
            return self.map("addcdiv_", top * alpha, bottom)
        return self.map("addcdiv_", top, bottom, value=alpha)

    def sqrt_plus(self, eps: Scalar) -> Batch:
        return self.map("sqrt").map("add_", eps)

    def norms(self, order: float) -> Tensor:
        """A vector with the norm of each tensor."""
        first = self.tensors[0]
        if self.foreach and first.is_cuda and TORCH >= (2, 1) and all(t.numel() for t in self.tensors):
            return torch.stack(torch._foreach_norm(self.tensors, order))
        if self.foreach and not first.is_cuda and order == 2 and first.numel() <= CPU_BATCH:
            return torch.stack([squares.sum() for squares in (self * self).tensors]).sqrt_()
        return torch.stack([norm(tensor, order) for tensor in self.tensors])

    def any_not_finite(self) -> Tensor:
        first = self.tensors[0]
        if self.foreach and first.is_cuda:
            found = torch.zeros(1, dtype=torch.float32, device=first.device)
            torch._amp_foreach_non_finite_check_and_unscale_([t.data for t in self.tensors], found, found + 1)
            return found[0] != 0
        return ~self.norms(math.inf).isfinite().all()


def factor_is(factor: Any, value: float) -> bool:
    """Whether `factor` is known to equal `value`, without asking a device."""
    return isinstance(factor, (float, int)) and factor == value


def norm(tensor: Tensor, order: float) -> Tensor:
    """The norm of all elements of any kind of tensor, as a scalar tensor that is not sparse."""
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.is_complex():
        tensor = tensor.abs()
    if tensor.numel() == 0:
        return torch.full((), 0.0 if order >= 0 else math.inf, dtype=tensor.dtype, device=tensor.device)
    if order == math.inf:
        return tensor.abs().max()
    if order > 0 and tensor.device.type == "cpu" and tensor.numel() > _NORM_RUN:
        flat = tensor.reshape(-1)
        whole = len(flat) // _NORM_RUN * _NORM_RUN
        runs = torch.linalg.vector_norm(flat[:whole].view(-1, _NORM_RUN), order, dim=1)
        return (runs.pow(order).sum() + flat[whole:].abs().pow(order).sum()) ** (1 / order)
    return torch.linalg.vector_norm(tensor, order)
