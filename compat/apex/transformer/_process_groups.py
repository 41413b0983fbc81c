"""Creating the process groups of `parallel_state`."""

from __future__ import annotations

import os
import warnings
import weakref
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist

from apex.transformer._device import current_device
from apex.transformer._ucc_util import HAS_UCC


class ExperimentalWarning(Warning):
    pass


def check_backends(*backends: str | None) -> None:
    for backend in backends:
        if backend not in (None, "nccl", "gloo", "ucc"):
            raise AssertionError(f"A backend must be None, 'nccl', 'gloo' or 'ucc', not {backend!r}.")
    if "ucc" in backends:
        if not HAS_UCC:
            raise ImportError("UCC backend requires pytorch source build with UCC installed and enabled")
        warnings.warn("The UCC backend is experimental.", ExperimentalWarning, stacklevel=3)


def set_nccl_ib_envs() -> None:
    os.environ["NCCL_NET"] = "IB"


def set_nccl_socket_envs() -> None:
    if "NCCL_SOCKET_IFNAME" not in os.environ:
        raise RuntimeError("NCCL_SOCKET_IFNAME must name the interface for groups that span InfiniBand blocks.")
    os.environ["NCCL_NET"] = "Socket"


def init_nccl_net(group: Any) -> None:
    """Have NCCL connect now: it reads NCCL_NET at a group's first collective."""
    if dist.get_rank(group) >= 0:
        token = torch.ones(1, device=current_device())
        dist.all_reduce(token, group=group)
        token.item()


def _new_nccl_group(ranks: Sequence[int], choose_network: Callable[[], None]) -> Any:
    before = os.environ.get("NCCL_NET")
    choose_network()
    try:
        group = dist.new_group(list(ranks), backend="nccl")
        init_nccl_net(group)
        return group
    finally:
        if before is None:
            del os.environ["NCCL_NET"]
        else:
            os.environ["NCCL_NET"] = before


def new_nccl_ib_group(ranks: Sequence[int]) -> Any:
    return _new_nccl_group(ranks, set_nccl_ib_envs)


def new_nccl_socket_group(ranks: Sequence[int]) -> Any:
    return _new_nccl_group(ranks, set_nccl_socket_envs)


def new_process_group(ranks: Sequence[int], backend: str | None) -> Any:
    """A collective over all ranks. With NUM_GPUS_PER_IB_BLOCK set, NCCL uses sockets between InfiniBand blocks."""
    block = os.environ.get("NUM_GPUS_PER_IB_BLOCK")
    if block is None or "nccl" not in (backend or dist.get_backend()):
        return dist.new_group(list(ranks), backend=backend)
    within_a_block = len({rank // int(block) for rank in ranks}) == 1
    return new_nccl_ib_group(ranks) if within_a_block else new_nccl_socket_group(ranks)


# For each world, the groups made so far. Torch owns them, until destroy_process_group.
_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def reused_group(purpose: str, ranks: Sequence[int], backend: str | None) -> Any:
    """The group, or None for a rank outside it. Each costs threads or GPU memory, so it is made only once.

    Two purposes never share a group, because the ranks need not agree on the order of their traffic.
    """
    made, key = _made.setdefault(dist.group.WORLD, {}), (purpose, tuple(ranks), backend)
    if key not in made:
        group = new_process_group(ranks, backend)
        made[key] = weakref.ref(group) if dist.get_rank() in ranks else None
    if made[key] is not None and made[key]() is None:
        raise RuntimeError(f"The {purpose} group was destroyed by hand. Leave that to destroy_process_group().")
    return made[key] and made[key]()
