"""Collectives over the tensor group, each paired with the one that carries its gradient back."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex.transformer._collectives import start_gather, start_reduce, start_reduce_scatter
from apex.transformer.parallel_state import (
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)
from apex.transformer.utils import _share

Collective = Callable[[Tensor], Tensor]


def _alone() -> bool:
    return get_tensor_model_parallel_world_size() == 1


def _reduce(input_: Tensor) -> Tensor:
    """Sum in place."""
    return input_ if _alone() else start_reduce(input_, get_tensor_model_parallel_group())()


def _sum(input_: Tensor) -> Tensor:
    return _reduce(input_.clone(memory_format=torch.contiguous_format))


def _identity(input_: Tensor) -> Tensor:
    return input_


def _split(input_: Tensor, dim: int) -> Tensor:
    if _alone():
        return input_
    length = _share(input_.shape[dim], f"Dimension {dim} of the input")
    # A view would keep the other ranks' parts alive.
    part = input_.narrow(dim, get_tensor_model_parallel_rank() * length, length)
    return part.clone(memory_format=torch.contiguous_format)


def _split_along_first_dim(input_: Tensor) -> Tensor:
    return _split(input_, 0)


def _split_along_last_dim(input_: Tensor) -> Tensor:
    return _split(input_, -1)


def _gather_along_first_dim(input_: Tensor) -> Tensor:
    return input_ if _alone() else start_gather(input_, get_tensor_model_parallel_group())()


def _gather_along_last_dim(input_: Tensor) -> Tensor:
    return input_ if _alone() else torch.cat(_gather_along_first_dim(input_.unsqueeze(0)).unbind(), -1)


def _reduce_scatter_along_first_dim(input_: Tensor) -> Tensor:
    _share(input_.shape[0], "Dimension 0 of the input")
    return input_ if _alone() else start_reduce_scatter(input_, get_tensor_model_parallel_group())()


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input_: Tensor, forward: Collective, backward: Collective) -> Tensor:
        if forward is _reduce:
            ctx.mark_dirty(input_)
        ctx.reverse = backward, _sum if forward is _reduce else forward
        return forward(input_)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Mapping.apply(grad, *ctx.reverse), None, None


def _mapped(input_: Tensor, forward: Collective, backward: Collective) -> Tensor:
    return input_ if _alone() else _Mapping.apply(input_, forward, backward)


def _reduce_temporary(input_: Tensor) -> Tensor:
    """`reduce_from_tensor_model_parallel_region`, in place, for a tensor that nothing else needs."""
    return _mapped(input_, _reduce, _identity)


def copy_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _mapped(input_, _identity, _sum)


def reduce_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _mapped(input_, _sum, _identity)


def scatter_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _mapped(input_, _split_along_last_dim, _gather_along_last_dim)


def gather_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _mapped(input_, _gather_along_last_dim, _split_along_last_dim)


def scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    return _mapped(input_, _split_along_first_dim, _gather_along_first_dim)


def reduce_scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    return _mapped(input_, _reduce_scatter_along_first_dim, _gather_along_first_dim)


def gather_from_sequence_parallel_region(input_: Tensor, to_model_parallel: bool = True) -> Tensor:
    """`to_model_parallel` says that each rank goes on with work of its own, so that their gradients add up."""
    backward = _reduce_scatter_along_first_dim if to_model_parallel else _split_along_first_dim
    return _mapped(input_, _gather_along_first_dim, backward)
