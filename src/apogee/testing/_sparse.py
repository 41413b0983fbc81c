"""Sparse variables, as functions of their values."""

from __future__ import annotations

from typing import Any, Callable

import torch

from apogee.testing import _tensors as tensors


def in_terms_of_values(
    func: Callable[..., Any], args: tuple[Any, ...], masked: bool
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Replace each COO variable by its stored values if `masked`, and otherwise by all of its entries."""
    dense, patterns = list(args), {}
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and arg.requires_grad and arg.is_sparse:
            sparse = arg.detach().coalesce()
            indices = sparse.indices() if masked else torch.ones(arg.shape[: arg.sparse_dim()]).nonzero().t()
            patterns[position] = indices.to(arg.device), arg.shape, sparse.values().shape[1:]
            dense[position] = (sparse.values().clone() if masked else sparse.to_dense()).requires_grad_()

    def of_values(*values: Any) -> tuple[Any, ...]:
        rebuilt = list(values)
        for position, (indices, shape, entry) in patterns.items():
            stored = values[position].reshape(indices.shape[1], *entry)
            rebuilt[position] = torch.sparse_coo_tensor(indices, stored, shape).coalesce()
        return tensors.as_tuple(func(*rebuilt))

    return (of_values, tuple(dense)) if patterns else (func, args)
