"""The public functions, and the checks of their input."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._runtime.casts import widened
from apogee._runtime.versions import eager_only, is_compiling
from apogee.linalg._autograd import cofactors, determinant

_DTYPES = (torch.float64, torch.float32, torch.complex128, torch.complex64)

# The derivatives branch on the values of the matrix, which no graph can hold.
_uncompiled_cofactors = eager_only(cofactors)
_uncompiled_determinant = eager_only(determinant)


def det(A: Tensor) -> Tensor:
    """The determinant of each matrix in `A`, of shape `(*, n, n)`. Its derivatives are right at singular ones too.

    Its gradient is `adjugate(A)` transposed, where `torch.linalg.det` goes through the inverse. The value is torch's.
    `A` is float32, float64, complex64 or complex128.

    Example:
        >>> A = torch.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
        >>> torch.autograd.grad(det(A), A)[0]
        tensor([[ 4., -2.],
                [-2.,  1.]])
    """
    A = widened(A)
    _check("det", A)
    return _uncompiled_determinant(A) if is_compiling() else determinant(A)


def adjugate(A: Tensor) -> Tensor:
    """The transposed cofactors of each matrix in `A`: `det(A) * inv(A)`, continued to singular matrices.

    Torch has no such function. It takes what `det` takes, and has derivatives of every order.

    Example:
        >>> adjugate(torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
        tensor([[ 6., -2.],
                [-3.,  1.]])
    """
    A = widened(A)
    _check("adjugate", A)
    return (_uncompiled_cofactors if is_compiling() else cofactors)(None, A).transpose(-2, -1)


def _check(name: str, A: Tensor) -> None:
    if not isinstance(A, Tensor):
        raise TypeError(f"linalg.{name}: A must be a Tensor, not {type(A).__name__}")
    shape = A.shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise RuntimeError(f"linalg.{name}: A must be a square matrix or a batch of them, but has shape {tuple(shape)}")
    if A.dtype not in _DTYPES:
        raise RuntimeError(f"linalg.{name}: A must be float32, float64, complex64 or complex128, but is {A.dtype}")
    if A.layout is not torch.strided:
        raise NotImplementedError(f"linalg.{name}: A must be dense, but has layout {A.layout}")
