"""Copies of DTensors with other placements, such as that of a gradient which is still a sum over ranks."""

from __future__ import annotations

from typing import Any, Sequence, Tuple

import torch

from apogee._runtime.shards import dtensor_module, local_shards

Placements = Tuple[Any, ...]


def settled(placements: Placements) -> Placements:
    """The placements once the pending reductions are made."""
    return tuple(dtensor_module().Replicate() if each.is_partial() else each for each in placements)


def is_linear(placement: Any) -> bool:
    """Whether `placement` is a pending sum or mean, whose terms can be scaled and added on their own ranks."""
    return type(placement) is dtensor_module().Partial and placement.reduce_op in ("sum", "avg")


def redistribute(tensors: Sequence[Any], target: Placements) -> list[Any]:
    """Copies of `tensors`, which share a mesh, placements and a dtype, placed as `target` says."""
    mesh, source, whole = tensors[0].device_mesh, tensors[0].placements, settled(target)
    with torch.no_grad():
        if settled(source) == whole and all(is_linear(each) for each in source if each.is_partial()):
            moved = _reduce_together(tensors)
        else:
            shards = local_shards([tensor.redistribute(mesh, whole) for tensor in tensors])
            # These may be slices of the originals: with gaps, which no kernel takes, and not ours to write.
            copies = [shard.clone(memory_format=torch.contiguous_format) for shard in shards]
            moved = [_wrap(copy, tensor, whole) for copy, tensor in zip(copies, tensors)]
        return moved if whole == target else [_as_terms(tensor, target) for tensor in moved]


def _reduce_together(tensors: Sequence[Any]) -> list[Any]:
    """One all-reduce for each pending mesh dimension, however many tensors there are."""
    module, shards = dtensor_module(), local_shards(tensors)
    mesh, source = tensors[0].device_mesh, tensors[0].placements
    pending = tuple(each if each.is_partial() else module.Replicate() for each in source)
    terms = module.DTensor.from_local(torch.cat([shard.reshape(-1) for shard in shards]), mesh, pending)
    (sums,) = local_shards([terms.redistribute(mesh, settled(pending))])
    parts, whole = sums.split([shard.numel() for shard in shards]), settled(source)
    return [_wrap(part.view(shard.shape), tensor, whole) for part, shard, tensor in zip(parts, shards, tensors)]


def _as_terms(tensor: Any, target: Placements) -> Any:
    """Equal shares of `tensor` on the dimensions that `target` leaves pending."""
    (shard,) = local_shards([tensor])
    for dim, placement in enumerate(target):
        if placement.is_partial() and placement.reduce_op == "sum":
            shard = shard / tensor.device_mesh.size(dim)
    return _wrap(shard, tensor, target)


def _wrap(shard: torch.Tensor, model: Any, placements: Placements) -> Any:
    from_local = dtensor_module().DTensor.from_local
    return from_local(shard, model.device_mesh, placements, shape=model.shape, stride=model.stride())
