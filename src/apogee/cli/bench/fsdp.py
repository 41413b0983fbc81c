"""Optimizer steps on DTensor parameters, placed as FSDP2 places them, in a group of one rank."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch

from apogee import optim
from apogee._runtime.shards import dtensor_module
from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job
from apogee.cli.bench.models import PARAMETER_LISTS, Shapes
from apogee.cli.bench.one_rank import join_one_rank_group

_SIZE = "gpt2-124M"
_ADAMW: dict[str, Any] = dict(lr=1e-4, weight_decay=0.1)


def _sharded_parameters(shapes: Shapes, device: torch.device) -> list[torch.nn.Parameter]:
    join_one_rank_group(device)
    module = dtensor_module()
    mesh = module.init_device_mesh(device.type, (1,))

    def sharded(shape: tuple[int, ...]) -> torch.Tensor:
        return module.DTensor.from_local(torch.randn(shape, device=device), mesh, [module.Shard(0)])

    params = [torch.nn.Parameter(sharded(shape)) for shape in shapes]
    for param, shape in zip(params, shapes):
        param.grad = sharded(shape)
    return params


def _ours(device: torch.device, clips: bool) -> Call:
    params = _sharded_parameters(PARAMETER_LISTS[_SIZE], device)
    return optim.FusedAdam(params, max_grad_norm=1.0 if clips else None, **_ADAMW).step


def _torchs(device: torch.device, clips: bool) -> Call:
    params = _sharded_parameters(PARAMETER_LISTS[_SIZE], device)
    optimizer = torch.optim.AdamW(params, fused=True, **_ADAMW)

    def call() -> None:
        if clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return call


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type != "cuda" or TORCH < (2, 5) or not torch.distributed.is_available():
        return
    count = sum(torch.Size(shape).numel() for shape in PARAMETER_LISTS[_SIZE])
    for name, bytes_each, clips in (("fsdp-adamw", 28, False), ("fsdp-clip+adamw", 32, True)):
        setups = {"apogee": _ours, "torch fused": _torchs}
        yield Job(
            name,
            _SIZE,
            bytes_each * count,
            {who: functools.partial(setup, device, clips) for who, setup in setups.items()},
        )
