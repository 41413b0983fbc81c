"""The loss of a linear head, and its gradients, from one chunk of logits at a time."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops import cross_entropy
from apogee._ops.cross_entropy.reference import NONE
from apogee._ops.launching import divide_up
from apogee._runtime import backend, versions
from apogee._runtime.tensors import HALVES, compute_dtype

_PRODUCTS: Any = torch._VF  # by the names that amp's O1 leaves alone
_ALIGNMENT = 64  # elements; matrix products are several times slower on rows that start at odd addresses


def chunk_rows(rows: int, row_bytes: int, has_kernels: bool, sums_weight: bool) -> int:
    """Enough for full speed of the matrix products, and to spread the cost of adding to the weight's gradient."""
    most = min(4096 if sums_weight else 2048, 2**30 // row_bytes)
    if not has_kernels:  # the portable path makes several float32 copies of a chunk
        most = min(512, 2**27 // row_bytes)
    chunks = divide_up(rows, max(most // 128, 1) * 128)
    return min(rows, divide_up(divide_up(rows, chunks), 128) * 128)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Into float32, so that hundreds of chunks lose nothing."""
    beta = 0 if is_first else 1
    if total.dtype is left.dtype:
        _PRODUCTS.addmm(total, left, right, beta=beta, out=total)
    elif versions.widens_products(left.device):
        _PRODUCTS.addmm(total, left, right, beta=beta, out_dtype=total.dtype, out=total)
    else:
        (total.copy_ if is_first else total.add_)(_PRODUCTS.mm(left, right))


def sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, grad: Tensor | None,
    options: Sequence[Any], wanted: Sequence[bool],
) -> tuple[Tensor, Any, Any, Any]:  # fmt: skip
    """Each row's loss, and the `wanted` gradients of their sum, weighted by any `grad`. The parameters' are wide."""
    (rows, _), classes, wide = hidden.shape, weight.shape[0], compute_dtype([hidden.dtype])
    losses, allocate = hidden.new_empty(rows, dtype=wide), hidden.new_empty if rows else hidden.new_zeros
    dhidden = allocate(hidden.shape) if wanted[0] else None
    dweight = allocate(weight.shape, dtype=wide) if wanted[1] else None
    dbias = hidden.new_zeros(classes, dtype=wide) if wanted[2] else None
    if not rows:
        return losses, dhidden, dweight, dbias
    step = chunk_rows(rows, classes * hidden.element_size(), backend.gpu_for(hidden.device) is not None, wanted[1])
    padded = divide_up(classes, _ALIGNMENT) * _ALIGNMENT if hidden.is_cuda and hidden.dtype in HALVES else classes
    memory = hidden.new_empty(step, padded)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        inputs, logits = hidden[part], memory[: min(step, rows - start), :classes]
        if bias is None:
            _PRODUCTS.mm(inputs, weight.t(), out=logits)
        else:
            _PRODUCTS.addmm(bias, inputs, weight.t(), out=logits)
        if not any(wanted):
            losses[part] = cross_entropy.cross_entropy.forward(logits, labels[part], *options, NONE)[0]  # type: ignore[assignment]
            continue
        losses[part] = cross_entropy.overwrite(logits, labels[part], grad if grad is None else grad[part], *options)[0]  # type: ignore[assignment]
        if dhidden is not None:
            _PRODUCTS.mm(logits, weight, out=dhidden[part])
        if dweight is not None:
            _add_product(dweight, logits.t(), inputs, start == 0)
        if dbias is not None:
            dbias += logits.sum(0, dtype=wide)
    return losses, dhidden, dweight, dbias
