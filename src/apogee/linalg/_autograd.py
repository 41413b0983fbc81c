"""The autograd rules.

Let T(A; E_1..E_k) be the k-th derivative of the cofactor matrix. It is linear and symmetric in the directions, so its
derivative in A along G is T(A; E_1..E_k, G), and in E_i it is T with G in place of E_i. One rule gives every order.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from apogee._runtime.versions import TORCH
from apogee.linalg import _private
from apogee.linalg._cofactors import Inverse, cofactor_derivative
from apogee.linalg._limit import check_memory

_HAS_FUNC = TORCH >= (2, 0)


def determinant(matrix: Tensor) -> Tensor:
    if _private.may_be_transformed():
        return _TransformedDet.apply(matrix) if _HAS_FUNC else _DualDet.apply(matrix)
    if matrix.requires_grad and torch.is_grad_enabled():
        return _Det.apply(matrix)
    return torch.linalg.det(matrix)


def cofactors(inverse: Inverse | None, matrix: Tensor, *directions: Tensor) -> Tensor:
    """T(matrix; directions), differentiable. `inverse` saves a factorisation where the caller has one."""
    recording = torch.is_grad_enabled()
    if recording:
        for index, direction in enumerate(directions):
            if _private.is_vectorized(direction):
                return _through_basis(matrix, direction, _without(directions, index))
    if _private.may_be_transformed():
        return (_TransformedCofactors if _HAS_FUNC else _DualCofactors).apply(matrix, *directions)
    if not recording:
        return cofactor_derivative(inverse, matrix, directions)
    edge = _MatrixEdge.apply(matrix, (inverse, directions)) if directions else matrix
    return _Cofactors.apply((inverse, matrix), edge, *directions)


def _through_basis(matrix: Tensor, direction: Tensor, others: Sequence[Tensor]) -> Tensor:
    """T by linearity in `direction`. Autograd silently drops the graph of a Function with a vectorized input."""
    n = matrix.shape[-1]
    check_memory(
        4 * matrix.numel() * n**2 * matrix.element_size(),
        f"A vectorized derivative of det that keeps its graph, at shape {tuple(matrix.shape)},",
        "Use torch.func or vectorize=False",
    )
    shape = (*matrix.shape[:-2], n * n, n, n)
    basis = torch.eye(n * n, dtype=matrix.dtype, device=matrix.device).reshape(n * n, n, n).expand(shape)
    columns = cofactors(None, *(tensor.unsqueeze(-3).expand(shape) for tensor in (matrix, *others)), basis)
    return (columns * direction.reshape(*shape[:-2], 1, 1)).sum(-3)


def _without(directions: Sequence[Tensor], index: int) -> tuple[Tensor, ...]:
    return (*directions[:index], *directions[index + 1 :])


def _conjugate(tensor: Tensor) -> Tensor:
    # A lazy conjugate breaks nested Jacobians, and conj_physical has no rule for vmap.
    return tensor.conj().clone() if tensor.is_complex() else tensor


def _det_vjp(inverse: Inverse | None, matrix: Tensor, grad: Tensor) -> Tensor:
    return _conjugate(cofactors(inverse, matrix)) * (grad.unsqueeze(-1).unsqueeze(-1) if matrix.dim() > 2 else grad)


def _vjp(inverse: Inverse | None, matrix: Tensor, directions: Sequence[Tensor], grad: Tensor | None) -> Tensor | None:
    return None if grad is None else _conjugate(cofactors(inverse, matrix, *directions, _conjugate(grad)))


def _direction_vjps(
    inverse: Inverse | None, matrix: Tensor, directions: Sequence[Tensor], grad: Tensor | None, needed: Sequence[bool]
) -> list[Tensor | None]:
    return [_vjp(inverse, matrix, _without(directions, i), grad) if need else None for i, need in enumerate(needed)]


# Reverse mode alone. These keep the forward's LU, and avoid setup_context, which doubles the cost of a small matrix.


class _Det(Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        det, lu, pivots = _private.factor_transpose(matrix)
        ctx.save_for_backward(matrix, det, lu, pivots)
        return det

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        matrix, det, lu, pivots = ctx.saved_tensors
        if torch.is_grad_enabled() or _private.may_be_transformed():
            det = det.detach().clone()  # it outlives this call, and the caller may write to the original
        return _det_vjp(Inverse(det, lu, pivots) if lu.numel() else None, matrix, grad)


class _Cofactors(Function):
    """T. With directions, the gradient of the matrix is left to the `_MatrixEdge` that `edge` came from."""

    @staticmethod
    def forward(ctx: Any, point: tuple[Inverse | None, Tensor], edge: Tensor, *directions: Tensor) -> Tensor:
        ctx.inverse, matrix = point
        ctx.save_for_backward(matrix, *directions)
        return _fresh(cofactor_derivative(ctx.inverse, matrix, directions))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        matrix, *directions = ctx.saved_tensors
        if not directions:
            return None, _vjp(ctx.inverse, matrix, (), grad)
        return (None, grad, *_direction_vjps(ctx.inverse, matrix, directions, grad, ctx.needs_input_grad[2:]))


class _MatrixEdge(Function):
    """Turns the gradient of T into that of its matrix.

    That is one order higher than the gradients of the directions. As a node of its own it runs only if it is asked
    for, which keeps `torch.autograd.functional.hvp` from computing a third derivative and discarding it.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, rest: tuple[Inverse | None, Sequence[Tensor]]) -> Tensor:
        ctx.inverse, directions = rest
        ctx.save_for_backward(matrix, *directions)
        return matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:  # type: ignore[override]
        matrix, *directions = ctx.saved_tensors
        return _vjp(ctx.inverse, matrix, directions, grad), None


def _fresh(result: Tensor) -> Tensor:
    """Autograd forbids writing to a view that a Function returns."""
    return result if _private.is_vectorized(result) else result.detach()


# Forward mode and torch.func. The `_Dual` classes serve torch before 2.0, which has no setup_context.


def _save(ctx: Any, inputs: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs)
    if _HAS_FUNC:
        ctx.save_for_forward(*inputs)
    else:
        ctx.inputs = inputs


def _primals(ctx: Any) -> list[Tensor]:
    return [forward_ad.unpack_dual(tensor)[0] for tensor in (ctx.saved_tensors if _HAS_FUNC else ctx.inputs)]


class _DualDet(Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        _save(ctx, (matrix,))
        return torch.linalg.det(matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return _det_vjp(None, ctx.saved_tensors[0], grad)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:  # type: ignore[override]
        with _private.forward_mode():
            return (cofactors(None, *_primals(ctx)) * tangent).sum((-2, -1))


class _TransformedDet(_DualDet):
    @staticmethod
    def forward(matrix: Tensor) -> Tensor:  # type: ignore[override]
        return torch.linalg.det(matrix)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _save(ctx, inputs)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int], matrix: Tensor) -> tuple[Tensor, int]:  # type: ignore[override]
        return determinant(matrix.movedim(in_dims[0], 0)), 0


class _DualCofactors(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        _TransformedCofactors.setup_context(ctx, inputs, None)
        return _TransformedCofactors.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        matrix, *directions = ctx.saved_tensors
        of_matrix = _vjp(None, matrix, directions, grad) if ctx.needs_input_grad[0] else None
        return (of_matrix, *_direction_vjps(None, matrix, directions, grad, ctx.needs_input_grad[1:]))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        with _private.forward_mode():
            matrix, *directions = _primals(ctx)
            kept = [directions, *(_without(directions, index) for index in range(len(directions)))]
            terms = [cofactors(None, matrix, *rest, new) for rest, new in zip(kept, tangents) if new is not None]
            return sum(terms[1:], terms[0])


class _TransformedCofactors(_DualCofactors):
    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:  # type: ignore[override]
        return _fresh(cofactor_derivative(None, inputs[0], inputs[1:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor | None) -> None:
        ctx.set_materialize_grads(False)  # a zero tangent of the matrix would cost a whole order
        _save(ctx, inputs)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *inputs: Tensor) -> tuple[Tensor, int]:
        stacks = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(inputs, in_dims)
        ]
        return cofactors(None, *stacks), 0
