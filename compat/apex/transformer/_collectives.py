"""Collectives that take any dtype, on NCCL and on gloo. A `start_` function returns the call that waits."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

Finish = Callable[[], Tensor]

# Gloo, and for int16 NCCL, knows only some dtypes.
_SAME_WIDTH = {torch.bfloat16: torch.float16, torch.int16: torch.float16, torch.bool: torch.uint8}
_SUMMED_AS = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.int16: torch.int32}


def on_gloo(group: Any, device: torch.device) -> bool:
    backend = str(dist.get_backend(group))
    return device.type == "cpu" or backend == "gloo" or "cuda:gloo" in backend


def _as_bits(tensor: Tensor) -> Tensor:
    return tensor.view(_SAME_WIDTH[tensor.dtype]) if tensor.dtype in _SAME_WIDTH else tensor


def _first_known(*names: str) -> Callable[..., Any]:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


def _when_done(work: Any, result: Callable[[], Tensor], *in_flight: Tensor) -> Finish:
    """`in_flight` stays alive until then."""

    def finish(_: Any = in_flight) -> Tensor:
        work.wait()
        return result()

    return finish


def broadcast(tensor: Tensor, source: int, group: Any) -> None:
    if tensor.numel() and dist.get_world_size(group) > 1:
        dist.broadcast(_as_bits(tensor), source, group)


def start_reduce(tensor: Tensor, group: Any, op: Any = dist.ReduceOp.SUM) -> Finish:
    """Reduce in place."""
    if dist.get_world_size(group) == 1:
        return lambda: tensor
    dtype = _SUMMED_AS.get(tensor.dtype, tensor.dtype) if on_gloo(group, tensor.device) else tensor.dtype
    staged = tensor.detach().to(dtype).contiguous()

    def result() -> Tensor:
        if staged.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(staged)
        return tensor

    return _when_done(dist.all_reduce(staged, op, group, async_op=True), result)


def start_gather(part: Tensor, group: Any) -> Finish:
    """Concatenate along the first dimension, in the order of the ranks."""
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return lambda: part
    whole = part.new_empty((ranks * part.shape[0], *part.shape[1:]))
    target, source = _as_bits(whole), _as_bits(part.detach().contiguous())
    if on_gloo(group, part.device):
        work = dist.all_gather(list(target.tensor_split(ranks)), source, group, async_op=True)
    else:
        gather = _first_known("all_gather_single", "all_gather_into_tensor", "_all_gather_base")
        work = gather(target, source, group=group, async_op=True)
    return _when_done(work, lambda: whole, source)


def start_reduce_scatter(whole: Tensor, group: Any) -> Finish:
    """Sum, and keep this rank's part of the first dimension. `whole` stays as it is."""
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return lambda: whole
    if on_gloo(group, whole.device):  # most versions have no reduce-scatter
        summed = start_reduce(whole.detach().clone(memory_format=torch.contiguous_format), group)
        return lambda: summed().tensor_split(ranks)[dist.get_rank(group)].clone()
    part, source = whole.new_empty((whole.shape[0] // ranks, *whole.shape[1:])), whole.detach().contiguous()
    reduce_scatter = _first_known("reduce_scatter_single", "reduce_scatter_tensor", "_reduce_scatter_base")
    return _when_done(reduce_scatter(part, source, group=group, async_op=True), lambda: part, source)
