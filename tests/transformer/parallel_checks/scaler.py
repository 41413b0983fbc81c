"""An overflow on one rank skips the step on all ranks of that model."""

import functools
import itertools

import torch
import torch.distributed as dist

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam
from apex.transformer import parallel_state
from apex.transformer._device import current_device
from apex.transformer.amp import GradScaler
from apogee._runtime.versions import TORCH
from parallel_checks.common import assert_close, start

RATE = dict(lr=0.25, eps=8.0)  # with gradients of 8, Adam steps by 1/8, and by more if they are still scaled


def sharded(params):
    group = parallel_state.get_data_parallel_group()
    return DistributedFusedAdam(params, process_group=group, bucket_cap_mb=0.001, **RATE)


def check_ranks_skip_together():
    if TORCH < (2, 3) and not torch.cuda.is_available():
        return  # torch's scaler serves CPUs from 2.3
    start(2, min(dist.get_world_size(), 2))
    kinds = [
        functools.partial(torch.optim.Adam, **RATE),
        functools.partial(FusedAdam, **RATE),
        functools.partial(FusedAdam, capturable=True, **RATE),
        sharded,
        *([functools.partial(torch.optim.Adam, fused=True, **RATE)] if TORCH >= (2, 4) else []),
    ]
    for make, unscale_first in itertools.product(kinds, (False, True)):
        param = torch.nn.Parameter(torch.ones(3, device=current_device()))
        optimizer, scaler = make([param]), GradScaler(4.0)
        for overflows, weight, scale in [(False, 0.875, 4), (True, 0.875, 2), (False, 0.75, 2)]:
            optimizer.zero_grad()
            # As on the early stages of a pipeline, the gradient comes scaled, and `scale` is never called.
            slope = float("inf") if overflows and dist.get_rank() == 0 else 8 * scaler.get_scale()
            (param * slope).sum().backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert_close(param, torch.full((3,), weight))
            assert scaler.get_scale() == scale


def check_a_rank_without_gradients_follows():
    if dist.get_world_size() == 1 or (TORCH < (2, 3) and not torch.cuda.is_available()):
        return
    start(2)
    param, scaler = torch.nn.Parameter(torch.ones(1, device=current_device())), GradScaler(4.0)
    if dist.get_rank() == 0:
        param.grad = torch.full_like(param, float("nan"))
    scaler.step(torch.optim.SGD([param], 1.0))
    scaler.update()
    assert (param.item(), scaler.get_scale()) == (1, 2 if dist.get_rank() < 2 else 4)
