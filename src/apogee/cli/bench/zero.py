"""DistributedFusedAdam on one NCCL rank: its update kernel alone, and all that it does in an iteration."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch
from torch import Tensor

from apogee.cli.bench.job import Call, Job
from apogee.cli.bench.models import PARAMETER_LISTS
from apogee.cli.bench.one_rank import join_one_rank_group
from apogee.distributed._zero import DistributedFusedAdam
from apogee.distributed._zero.update import update_shard

_MODEL = "gpt2-124M"
_BF16 = dict(param_sync_dtype=torch.bfloat16)
_REMAINDERS = dict(_BF16, store_params=False, store_param_remainders=True)
# Name, the model's dtype, options, and the bytes that the update moves for each parameter
_FORMS: list[tuple[str, torch.dtype, dict[str, Any], int]] = [
    ("", torch.float32, {}, 32),
    ("-bf16", torch.bfloat16, _BF16, 30),
    ("-remainders", torch.bfloat16, _REMAINDERS, 28),
]


def _whole_step(optimizer: DistributedFusedAdam, grads: list[Tensor]) -> None:
    optimizer.zero_grad(set_to_none=True)
    for param, grad in zip(optimizer.parameters(), grads):
        param.grad = grad
    optimizer.step()


def _setup(device: torch.device, dtype: torch.dtype, options: dict[str, Any], whole: bool) -> Call:
    join_one_rank_group(device)
    params = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in PARAMETER_LISTS[_MODEL]]
    optimizer = DistributedFusedAdam(params, lr=1e-4, weight_decay=0.1, **options)
    step = functools.partial(_whole_step, optimizer, [torch.randn_like(param) for param in params])
    if whole:
        return step
    step()
    buckets, rules = optimizer.state["buckets"], optimizer._rules()
    outgoing = [torch.empty(bucket.shard_size, dtype=bucket.param_sync_dtype, device=device) for bucket in buckets]

    @torch.no_grad()
    def update() -> None:
        for bucket, shard in zip(optimizer.state["buckets"], outgoing):
            update_shard(bucket, shard, rules)

    return update


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type != "cuda" or not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return
    count = sum(torch.Size(shape).numel() for shape in PARAMETER_LISTS[_MODEL])
    for suffix, dtype, options, bytes_each in _FORMS:
        setup = functools.partial(_setup, device, dtype, options, whole=False)
        yield Job("zero-update" + suffix, _MODEL, bytes_each * count, {"apogee": setup})
    # The floor adds a copy each for packing the gradients, the reduce-scatter, and unpacking the weights.
    whole = functools.partial(_setup, device, torch.float32, {}, whole=True)
    yield Job("zero-step", _MODEL, (32 + 3 * 8) * count, {"apogee": whole})
