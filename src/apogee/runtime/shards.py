"""DTensors, whose values are spread over a mesh of ranks."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor" and hasattr(tensor, "device_mesh")


def replicated_like(value: Tensor, model: Any) -> Tensor:
    """`value`, which every rank holds, as a DTensor on the mesh of `model` if that is one."""
    return type(model).from_local(value, model.device_mesh, run_check=False) if is_dtensor(model) else value


def gather_from_shards(tensor: Any, measure: Callable[[Tensor], Tensor]) -> Tensor:
    """A vector with one number for each distinct shard of a DTensor, the same on every rank."""
    from torch.distributed._tensor import Replicate, Shard

    mesh = tensor.device_mesh
    summed = tensor.redistribute(mesh, [Replicate() if each.is_partial() else each for each in tensor.placements])
    placements = [each if each.is_replicate() else Shard(0) for each in summed.placements]
    return (
        type(tensor).from_local(measure(summed.to_local()).reshape(1), mesh, placements, run_check=False).full_tensor()
    )
