"""Process groups: that there is one, what it can carry, and private ones for traffic that overlaps other work."""

from __future__ import annotations

import weakref
import zlib
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apogee._runtime.shards import has_dtensor
from apogee._runtime.versions import TORCH

_BROADCAST_BYTES = 2**26  # bounds the memory that a broadcast of a whole model borrows


def require_group(user: str) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"{user} needs a process group. Start the program with torchrun, "
            "and call torch.distributed.init_process_group first."
        )


def transport(group: Any, device_type: str) -> str | None:
    """The name of the backend that carries this device type's tensors, or None if `group` has none for it."""
    if hasattr(dist, "get_backend_config"):  # a group that was made without a name has one for each device type
        return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device_type)
    name = str(dist.get_backend(group))
    if name == "undefined":
        return {"cpu": "gloo", "cuda": "nccl"}.get(device_type)
    return None if name == "nccl" and device_type != "cuda" else name


def backend_object(group: Any, device: torch.device) -> Any:
    return group._get_backend(device) if TORCH >= (2, 0) else group


def control_device(params: Sequence[Tensor], group: Any = None) -> torch.device:
    """Where the ranks' small messages about `params` lie."""
    return params[0].device if params else torch.device("cpu" if transport(group, "cpu") else "cuda")


def wire_dtype(dtype: torch.dtype, device: torch.device, group: Any = None) -> torch.dtype:
    """The dtype in which `dtype` is summed: gloo learnt bfloat16 late."""
    lacking = dtype is torch.bfloat16 and TORCH < (2, 1) and transport(group, device.type) == "gloo"
    return torch.float32 if lacking else dtype


def movable(tensor: Tensor) -> Tensor:
    """The same bits in a dtype that every transport can copy."""
    return tensor.view(torch.float16) if tensor.dtype in (torch.int16, torch.bfloat16) else tensor


def largest_over_ranks(numbers: Sequence[int], device: torch.device, group: Any = None) -> list[int]:
    """Each number's maximum over the ranks. The host waits for it."""
    if not numbers:
        return []
    values = torch.tensor(numbers, dtype=torch.int64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values.tolist()


def ranks_agree(description: Any, device: torch.device, group: Any = None) -> bool:
    digest = zlib.crc32(repr(description).encode())
    return largest_over_ranks([digest, -digest], device, group) == [digest, -digest]


def require_same_on_all_ranks(params: Sequence[Tensor], what: str, group: Any = None) -> None:
    """Raise on every rank unless all have the same shapes and dtypes. Otherwise buffers would mix or hang."""
    if not ranks_agree([(tuple(param.shape), param.dtype) for param in params], control_device(params, group), group):
        raise RuntimeError(
            f"The {what} differ between the ranks in number, shape or dtype. "
            f"Rank {dist.get_rank()} has {len(params)}, with {sum(param.numel() for param in params)} elements."
        )


def refuse_dtensors(tensors: Sequence[Tensor]) -> None:
    if has_dtensor(tensors):
        raise TypeError(
            "DTensors cannot be sent in a flat buffer, since the ranks hold different parts of them. "
            "For data parallelism on such a model, use torch's fully_shard."
        )


def broadcast_parameters(params: Sequence[Tensor]) -> None:
    """Give every rank the values of rank 0, once it is known that all have the same model."""
    refuse_dtensors(params)
    require_same_on_all_ranks(params, "model's parameters")
    real = (torch.view_as_real(param.detach()) if param.is_complex() else param.detach() for param in params)
    tensors = [movable(tensor) for tensor in real if tensor.numel()]
    if tensors:
        dist._broadcast_coalesced(dist.distributed_c10d._get_default_group(), tensors, _BROADCAST_BYTES, 0)


class Lease:
    """Keeps `groups` for its holder."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self.groups = list(groups)


class _Pool:
    def __init__(self) -> None:
        self.world: Any = None
        self.groups: list[Any] = []
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()


_pool = _Pool()


def lease_private_groups(count: int, device: torch.device) -> Lease:
    """Groups of all ranks that nobody else sends on, so that no other collective can be taken for a bucket.

    A group costs threads or GPU memory, so those that every rank has let go of are used again.
    """
    if _pool.world is None or _pool.world() is not dist.group.WORLD:
        _pool.world, _pool.groups = weakref.ref(dist.group.WORLD), []
    held = {id(group) for lease in _pool.leases for group in lease.groups}
    taken = largest_over_ranks([id(ref()) in held for ref in _pool.groups], device)
    groups = [ref() for ref, is_taken in zip(_pool.groups, taken) if not is_taken][:count]
    while len(groups) < count:
        groups.append(dist.new_group(timeout=_default_groups_timeout(device)))
        _pool.groups.append(weakref.ref(groups[-1]))  # torch owns it, until destroy_process_group
    lease = Lease(groups)
    _pool.leases.add(lease)
    return lease


def _default_groups_timeout(device: torch.device) -> Any:
    # MPI, and the wrapper of TORCH_DISTRIBUTED_DEBUG, have no options.
    options = getattr(backend_object(dist.group.WORLD, device), "options", None)
    return dist.default_pg_timeout if options is None else options._timeout


def create_syncbn_process_group(group_size: int) -> Any:
    """Split the ranks into runs of `group_size`, and return this rank's group; for 0, None. All ranks must call it.

    `group_size` must divide the number of ranks. The result is a `process_group` for `SyncBatchNorm`.

    Example:
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> dist.get_world_size(create_syncbn_process_group(1))
        1
        >>> dist.destroy_process_group()
    """
    if group_size == 0:
        return None
    require_group("create_syncbn_process_group")
    world_size = dist.get_world_size()
    if group_size < 0 or world_size % group_size:
        raise AssertionError(f"group_size must divide the {world_size} ranks, and {group_size} does not.")
    groups = [dist.new_group(list(range(first, first + group_size))) for first in range(0, world_size, group_size)]
    return groups[dist.get_rank() // group_size]
