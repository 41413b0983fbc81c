"""DTensors, whose values are spread over a mesh of ranks: recognising one, and reaching this rank's shard."""

from __future__ import annotations

import importlib
import operator
from typing import Any, Sequence

from torch import Tensor

from apogee._runtime.versions import TORCH

_LOCAL, _SPEC = operator.attrgetter("_local_tensor"), operator.attrgetter("_spec")


def dtensor_module() -> Any:
    """Where DTensor and its placements are. Importing it is slow, so ask only once there is a DTensor."""
    return importlib.import_module("torch.distributed.tensor" if TORCH >= (2, 5) else "torch.distributed._tensor")


def _is_dtensor_class(kind: type) -> bool:
    return hasattr(kind, "_local_tensor") and hasattr(kind, "device_mesh")


def is_dtensor(value: Any) -> bool:
    return _is_dtensor_class(type(value))


def has_dtensor(tensors: Sequence[Any]) -> bool:
    return any(map(_is_dtensor_class, set(map(type, tensors))))


def specs_of(tensors: Sequence[Any]) -> list[Any]:
    """What holds each DTensor's mesh, placements, shape and dtype; None for any other tensor."""
    return _read(tensors, _SPEC, [None] * len(tensors))


def local_shards(tensors: Sequence[Any]) -> list[Tensor]:
    """This rank's part of each DTensor, at a fraction of the cost of `to_local`; any other tensor as it is."""
    shards = _read(tensors, _LOCAL, tensors)
    # A gradient's last collective may still be under way. `wait` orders the stream, and does not stop the host.
    pending = {kind for kind in set(map(type, shards)) if kind.__name__ == "AsyncCollectiveTensor"}
    return [shard.wait() if type(shard) in pending else shard for shard in shards] if pending else shards


def _read(tensors: Sequence[Any], getter: operator.attrgetter, others: Sequence[Any]) -> list[Any]:
    kinds = set(map(type, tensors))
    sharded = set(filter(_is_dtensor_class, kinds))
    if sharded == kinds:
        return list(map(getter, tensors))
    return [getter(tensor) if type(tensor) in sharded else other for tensor, other in zip(tensors, others)]


def replicated_like(value: Tensor, model: Any) -> Any:
    """`value`, which every rank holds, as a DTensor on the mesh of the DTensor `model`."""
    return dtensor_module().DTensor.from_local(value, model.device_mesh, run_check=False)
