"""Gradient clipping."""

from __future__ import annotations

from typing import Iterable, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._runtime import gradient_owners, versions
from apogee._runtime.shards import is_dtensor, replicated_like
from apogee._runtime.tensors import compute_dtype


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place by `min(1, max_norm / (norm + 1e-6))`, and return their norm from before.

    It takes the place of `torch.nn.utils.clip_grad_norm_`, whose `foreach` it accepts and ignores. The norm of
    16-bit gradients is summed and returned in float32. Nothing waits for the GPU unless `error_if_nonfinite` is set
    or some gradients are on the CPU. If there are DTensors, the norm is that of the whole tensors, as a replicated
    DTensor. With parameters of a `DistributedFusedAdam`, all its ranks must call this together.

    Args:
        parameters: a tensor or an iterable of them. Those without a gradient are skipped.
        norm_type: the p of the p-norm, which may be `inf`.
        error_if_nonfinite: raise `RuntimeError` if the norm is inf or NaN.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_norm_(weight, 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if gradient_owners.by_id and any(id(parameter) in gradient_owners.by_id for parameter in parameters):
        return _clip_sharded(parameters, max_norm, float(norm_type), error_if_nonfinite)
    all_grads = [parameter.grad for parameter in parameters]
    grads = [grad for grad in all_grads if grad is not None]
    if not grads:
        return torch.tensor(0.0)
    limit, order = max_norm if isinstance(max_norm, Tensor) else float(max_norm), float(norm_type)
    is_watched = versions.is_compiling() or versions.is_transforming()
    if is_watched and not error_if_nonfinite and not any(is_dtensor(grad) for grad in grads):
        return _clip_traceably(grads, limit, order)
    return _clip(all_grads, grads, limit, order, error_if_nonfinite)


@versions.eager_only
def _clip(
    all_grads: Sequence[Tensor | None], grads: list[Tensor], max_norm: float, order: float, error_if_nonfinite: bool
) -> Tensor:
    def describe(column: int, row: int) -> str:
        return f"parameters[{[i for i, grad in enumerate(all_grads) if grad is not None][row]}].grad"

    plan = Plan([grads], describe, written=[0], sparse=[0], complexes=True)
    # A pending sum is scaled term by term, but only a plan that writes nothing may add the terms up.
    measured = Plan([grads], describe, sparse=[0], complexes=True) if plan.spread and plan.spread.is_partial else plan
    if order == 2:
        norm, factor = jobs.norm_and_factor(jobs.row_totals(measured, plan.home), max_norm)
    else:
        norm = torch.linalg.vector_norm(jobs.row_norms(measured, order), order)
        factor = jobs.clipping_factor(norm, max_norm)
    if error_if_nonfinite:
        _require_finite(norm, order)
    plan.run(jobs.scale, factor)
    versions.mark_written(grads)
    return norm if plan.spread is None else replicated_like(norm, next(filter(is_dtensor, grads)))


def _require_finite(norm: Tensor, order: float) -> None:
    if not norm.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {order} is non-finite, so it cannot be clipped. "
            "Pass error_if_nonfinite=False to apply it anyway."
        )


@versions.eager_only
def _clip_sharded(parameters: list[Tensor], max_norm: float, order: float, error_if_nonfinite: bool) -> Tensor:
    owned, free = gradient_owners.split(parameters)
    norms = [owner.norm_of(params, order) for owner, params in owned.items()]
    grads = [parameter.grad for parameter in free if parameter.grad is not None]
    plan = Plan([grads], written=[0], sparse=[0], complexes=True)
    others = [jobs.row_norms(plan, order).to(norms[0])] if grads else []
    norm = torch.linalg.vector_norm(torch.cat([torch.stack(norms), *others]), order)
    if error_if_nonfinite:
        _require_finite(norm, order)
    factor = jobs.clipping_factor(norm, max_norm)
    for owner, params in owned.items():
        owner.multiply_some(params, factor)
    plan.run(jobs.scale, factor)
    versions.mark_written(grads)
    return norm


def _clip_traceably(grads: list[Tensor], max_norm: float, order: float) -> Tensor:
    """The same in operators that torch.compile can fuse with their neighbours, and that vmap can batch."""
    with torch.no_grad():
        dtype = compute_dtype([grad.dtype for grad in grads])
        norms = [torch.linalg.vector_norm(grad.to(dtype), order).to(grads[0].device) for grad in grads]
        norm = torch.linalg.vector_norm(torch.stack(norms), order)
        factor = jobs.clipping_factor(norm, max_norm)
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return norm
