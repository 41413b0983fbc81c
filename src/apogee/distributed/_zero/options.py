"""The checks of the constructor's arguments. Nothing here changes anything."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apogee._runtime.tensors import FLOATS, HALVES, is_expanded, is_plain
from apogee.distributed._groups import require_group, transport
from apogee.optim._groups import parameter_name

_STATE_DTYPES = (*HALVES, torch.float32)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Dtypes(NamedTuple):
    """What the parameters of one bucket have in common."""

    state: torch.dtype
    grad_sync: torch.dtype
    param_sync: torch.dtype

    def checked(self) -> Dtypes:
        choices = (_STATE_DTYPES, _STATE_DTYPES, FLOATS + _INTEGERS)
        for name, dtype, allowed in zip(("dtype", "grad_sync_dtype", "param_sync_dtype"), self, choices):
            if dtype not in allowed:
                raise ValueError(f"{name} is {dtype!r}; it must be one of {', '.join(map(str, allowed))}.")
        return self

    def overridden(
        self, state: torch.dtype | None, grad_sync: torch.dtype | None, param_sync: torch.dtype | None
    ) -> Dtypes:
        if state not in (None, self.state):
            raise ValueError(f"dtype is {state}, but all state has the optimizer's dtype, {self.state}.")
        return Dtypes(self.state, grad_sync or self.grad_sync, param_sync or self.param_sync).checked()


class Storage(NamedTuple):
    """How the state is kept."""

    dtypes: Dtypes
    masters: bool
    remainders: bool
    scaled: bool

    def check(self, capturable: bool) -> None:
        state, _, param_sync = self.dtypes.checked()
        if self.remainders and (self.masters or state is not torch.float32 or param_sync is not torch.bfloat16):
            raise RuntimeError(
                "store_param_remainders needs store_params=False, dtype=torch.float32 and "
                f"param_sync_dtype=torch.bfloat16, but they are {self.masters}, {state} and {param_sync}."
            )
        if self.scaled and (not self.masters or state not in HALVES or param_sync is torch.float32):
            raise RuntimeError(
                "with_scaled_states needs store_params=True, a 16-bit dtype and a param_sync_dtype other than "
                f"torch.float32, but they are {self.masters}, {state} and {param_sync}."
            )
        if capturable and (self.remainders or self.scaled):
            raise RuntimeError("capturable=True goes with neither store_param_remainders nor with_scaled_states.")


def check_pipeline(bucket_cap_mb: float, pipeline_size: int, nccl_ub: bool, contiguous_grad_buffer: bool) -> None:
    if not 0 < bucket_cap_mb < math.inf:
        raise ValueError(f"bucket_cap_mb is {bucket_cap_mb}; it must be positive and finite.")
    if not isinstance(pipeline_size, int) or pipeline_size < 1:
        raise ValueError(f"pipeline_size is {pipeline_size!r}; it must be a whole number, at least 1.")
    if nccl_ub and not contiguous_grad_buffer:
        raise RuntimeError("nccl_ub=True needs contiguous_grad_buffer=True.")


def check_groups(whole: Any, distributed: Any, redundant: Any) -> tuple[Any, Any]:
    """The first two groups with their defaults filled in."""
    require_group("DistributedFusedAdam")
    whole = dist.group.WORLD if whole is None else whole
    distributed = whole if distributed is None else distributed
    named = {"process_group": whole, "distributed_process_group": distributed, "redundant_process_group": redundant}
    for name, group in named.items():
        if dist.get_rank(group) < 0:
            raise RuntimeError(f"Rank {dist.get_rank()} is not a member of {name}.")
    size, shards = dist.get_world_size(whole), dist.get_world_size(distributed)
    replicas = 1 if redundant is None else dist.get_world_size(redundant)
    if size != shards * replicas:
        raise RuntimeError(
            f"process_group has {size} ranks, which is not the product of the {shards} of distributed_process_group "
            f"and the {replicas} of redundant_process_group."
        )
    return whole, distributed


def choose_device(requested: torch.device | str | int | None, params: Sequence[Tensor], group: Any) -> torch.device:
    """Where the state lives. A bare "cuda" follows the parameters, and stays on a CPU if the group can serve one."""
    device = torch.device("cuda" if requested is None else requested)
    gpu_only = transport(group, "cpu") is None
    if device == torch.device("cuda"):
        unplaced = torch.device("cuda", torch.cuda.current_device()) if gpu_only else torch.device("cpu")
        return next((param.device for param in params if param.is_cuda), unplaced)
    if device.type == "cuda" and device.index < torch.cuda.device_count():
        return device
    if device.type == "cpu" and not gpu_only:
        return torch.device("cpu")
    raise RuntimeError(
        f"device is {device}, which this machine lacks or the {dist.get_backend(group)} backend cannot serve."
    )


def check_parameters(index: int, params: Sequence[Tensor], device: torch.device) -> None:
    seen = set()
    for position, param in enumerate(params):
        name = parameter_name(index, position)
        if param.dtype not in FLOATS:
            raise RuntimeError(f"{name} is {param.dtype}, but must be float16, bfloat16, float32 or float64.")
        if not is_plain(param) or is_expanded(param):
            raise RuntimeError(
                f"{name} is not an ordinary dense tensor on a CPU or a GPU. For DTensor parameters use FusedAdam."
            )
        if param.is_cuda and param.device != device:
            raise RuntimeError(f"{name} is on {param.device}, but the optimizer's device is {device}.")
        if id(param) in seen:
            raise ValueError(f"{name} appears twice in its group.")
        seen.add(id(param))
