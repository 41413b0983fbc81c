"""How a parameter is cut among the tensor ranks: the attributes that say so, and its first values."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex.transformer.parallel_state import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from apex.transformer.tensor_parallel._streams import get_cuda_rng_tracker
from apex.transformer.utils import divide

InitMethod = Callable[[Tensor], Any]

_MODEL_PARALLEL_ATTRIBUTE_DEFAULTS = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}


def set_tensor_model_parallel_attributes(tensor: Tensor, is_parallel: bool, dim: int, stride: int) -> None:
    for name in _MODEL_PARALLEL_ATTRIBUTE_DEFAULTS:
        if hasattr(tensor, name):
            raise AssertionError(f"The tensor already has {name}={getattr(tensor, name)}.")
    for name, value in zip(_MODEL_PARALLEL_ATTRIBUTE_DEFAULTS, (is_parallel, dim, stride)):
        setattr(tensor, name, value)


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    for name, default in _MODEL_PARALLEL_ATTRIBUTE_DEFAULTS.items():
        setattr(tensor, name, getattr(tensor, name, default))


def copy_tensor_model_parallel_attributes(destination_tensor: Tensor, source_tensor: Tensor) -> None:
    for name in _MODEL_PARALLEL_ATTRIBUTE_DEFAULTS:
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))


def param_is_not_tensor_parallel_duplicate(param: Tensor) -> bool:
    return getattr(param, "tensor_model_parallel", False) or get_tensor_model_parallel_rank() == 0


def _initialize_affine_weight_gpu(weight: Tensor, init_method: InitMethod, partition_dim: int, stride: int = 1) -> None:
    """Fill the shard from this rank's own random stream."""
    with get_cuda_rng_tracker().fork():
        set_tensor_model_parallel_attributes(weight, True, partition_dim, stride)
        init_method(weight)


def _initialize_affine_weight_cpu(
    weight: Tensor,
    output_size: int,
    input_size: int,
    per_partition_size: int,
    partition_dim: int,
    init_method: InitMethod,
    stride: int = 1,
    return_master_weight: bool = False,
    *,
    params_dtype: torch.dtype = torch.float32,
) -> Tensor | None:
    """Draw the whole weight and keep a shard, so that the values do not depend on the number of ranks."""
    piece = divide(per_partition_size, stride)
    own = slice(get_tensor_model_parallel_rank(), None, get_tensor_model_parallel_world_size())
    set_tensor_model_parallel_attributes(weight, True, partition_dim, stride)
    whole = torch.empty(output_size, input_size, dtype=torch.float32, device="cpu")
    init_method(whole)
    whole = whole.to(params_dtype)
    shard = torch.cat(whole.split(piece, partition_dim)[own], partition_dim)
    if weight.shape != shard.shape:
        raise RuntimeError(f"The weight has shape {tuple(weight.shape)}, but this rank's part {tuple(shard.shape)}.")
    weight.detach().copy_(shard)
    return whole if return_master_weight else None
