"""Giving the batch that one tensor rank has loaded to the others."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._collectives import broadcast
from apex.transformer._device import current_device


def _fault(keys: Sequence[Any], data: Mapping[Any, Tensor] | None, dtype: torch.dtype | None) -> str | None:
    for key in keys:
        if data is None or key not in data or not isinstance(data[key], Tensor):
            return f"The data has no tensor {key!r}."
        if dtype is not None and data[key].dtype != dtype:
            return f"{key!r} has dtype {data[key].dtype}, not {dtype}."
    return None


def _check_data_types(keys: Sequence[Any], data: Mapping[Any, Tensor], target_dtype: torch.dtype) -> None:
    fault = _fault(keys, data, target_dtype)
    if fault:
        raise AssertionError(fault)


def _build_key_size_numel_dictionaries(
    keys: Sequence[Any], data: Any, dtype: torch.dtype | None = None
) -> tuple[dict[Any, list[int]], dict[Any, int], int]:
    """The shapes on tensor rank 0, their sizes, and the total. A fault in its data raises on every rank."""
    message: list[Any] = [None]
    if parallel_state.get_tensor_model_parallel_rank() == 0:
        message = [_fault(keys, data, dtype) or [list(data[key].shape) for key in keys]]
    if parallel_state.get_tensor_model_parallel_world_size() > 1:
        source = parallel_state.get_tensor_model_parallel_src_rank()
        dist.broadcast_object_list(message, source, parallel_state.get_tensor_model_parallel_group())
    if isinstance(message[0], str):
        raise AssertionError(f"On tensor-parallel rank 0: {message[0]}")
    shapes = dict(zip(keys, message[0]))
    sizes = {key: torch.Size(shape).numel() for key, shape in shapes.items()}
    return shapes, sizes, sum(sizes.values())


def broadcast_data(keys: Sequence[Any], data: Any, datatype: torch.dtype) -> dict[Any, Tensor]:
    """The named tensors of tensor rank 0, on this rank's device. The other ranks may pass None as `data`."""
    shapes, sizes, total = _build_key_size_numel_dictionaries(keys, data, datatype)
    if parallel_state.get_tensor_model_parallel_rank() == 0 and total:
        flat = torch.cat([data[key].detach().reshape(-1).to(current_device()) for key in shapes])
    else:
        flat = torch.empty(total, dtype=datatype, device=current_device())
    source = parallel_state.get_tensor_model_parallel_src_rank()
    broadcast(flat, source, parallel_state.get_tensor_model_parallel_group())
    result, offset = {}, 0
    for key, shape in shapes.items():
        result[key] = flat.narrow(0, offset, sizes[key]).view(shape)
        offset += sizes[key]
    return result
