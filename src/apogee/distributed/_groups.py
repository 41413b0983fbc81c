"""Process groups: that there is one, what it can carry, and private ones for traffic that overlaps other work."""

from __future__ import annotations

import weakref
import zlib
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apogee._runtime.versions import TORCH


def require_group(user: str) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"{user} needs a process group. Start the program with torchrun, "
            "and call torch.distributed.init_process_group first."
        )


def wire_dtype(dtype: torch.dtype, group: Any = None) -> torch.dtype:
    """The dtype in which `dtype` travels: gloo learnt bfloat16 late."""
    lacking = dtype is torch.bfloat16 and TORCH < (2, 1) and dist.get_backend(group) == "gloo"
    return torch.float32 if lacking else dtype


def require_same_on_all_ranks(params: Sequence[Tensor], what: str, group: Any = None) -> None:
    """Raise on every rank unless all have the same shapes and dtypes. Otherwise buffers would mix or hang."""
    digest = zlib.crc32(repr([(tuple(param.shape), param.dtype) for param in params]).encode())
    extremes = torch.tensor([digest, -digest], device=_control_device(params))
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.tolist() != [digest, -digest]:
        raise RuntimeError(
            f"The {what} differ between the ranks in number, shape or dtype. "
            f"Rank {dist.get_rank()} has {len(params)}, with {sum(param.numel() for param in params)} elements."
        )


def sum_over_ranks(numbers: Sequence[int], params: Sequence[Tensor], group: Any = None) -> list[int]:
    """The sums of each rank's `numbers`, by way of the device of `params`. The host waits for it."""
    total = torch.tensor(numbers, dtype=torch.int32, device=_control_device(params))
    dist.all_reduce(total, group=group)
    return total.tolist()


def _control_device(params: Sequence[Tensor]) -> torch.device:
    return params[0].device if params else torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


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


def lease_private_groups(count: int, params: Sequence[Tensor]) -> Lease:
    """Groups of all ranks that nobody else sends on, so their traffic needs no fixed order among other collectives.

    A group costs threads or GPU memory, so those that every rank has let go of are used again.
    """
    if _pool.world is None or _pool.world() is not dist.group.WORLD:
        _pool.world, _pool.groups = weakref.ref(dist.group.WORLD), []
    held = {id(group) for lease in _pool.leases for group in lease.groups}
    holders = sum_over_ranks([id(ref()) in held for ref in _pool.groups], params) if _pool.groups else []
    groups = [ref() for ref, ranks in zip(_pool.groups, holders) if not ranks][:count]
    while len(groups) < count:
        groups.append(dist.new_group(timeout=_default_groups_timeout(_control_device(params))))
        _pool.groups.append(weakref.ref(groups[-1]))  # torch owns it, until destroy_process_group
    lease = Lease(groups)
    _pool.leases.add(lease)
    return lease


def _default_groups_timeout(device: torch.device) -> Any:
    world: Any = dist.group.WORLD
    backend = world._get_backend(device) if TORCH >= (2, 0) else world
    options = getattr(backend, "options", None)  # MPI, and the wrapper of TORCH_DISTRIBUTED_DEBUG, have none
    return dist.default_pg_timeout if options is None else options._timeout


def create_syncbn_process_group(group_size: int) -> Any:
    """Split the ranks into runs of `group_size`, and return this rank's group; for 0, None. All ranks must call it."""
    if group_size == 0:
        return None
    require_group("create_syncbn_process_group")
    world_size = dist.get_world_size()
    if group_size < 0 or world_size % group_size:
        raise AssertionError(f"group_size must divide the {world_size} ranks, and {group_size} does not.")
    groups = [dist.new_group(list(range(first, first + group_size))) for first in range(0, world_size, group_size)]
    return groups[dist.get_rank() // group_size]
