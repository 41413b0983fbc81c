"""The process group of the distributed jobs, which the benchmark runs in its own single process."""

from __future__ import annotations

import atexit

import torch
import torch.distributed as dist


def join_one_rank_group(device: torch.device) -> None:
    """Make this process a group of one rank until it ends: NCCL for a GPU, else gloo. An existing group stays."""
    if dist.is_initialized():
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
