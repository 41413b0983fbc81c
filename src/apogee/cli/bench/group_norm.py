"""GroupNorm and SiLU on channels-last images, at the sizes of diffusion models."""

from __future__ import annotations

import functools
from typing import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from apogee.cli.bench.job import Job
from apogee.cli.bench.layers import layer_jobs, with_torch_peers
from apogee.ops.group_norm import group_norm

_GROUPS, _EPS = 32, 1e-5
_GPU_SHAPES = [(16, 320, 64, 64), (16, 1280, 16, 16), (4, 128, 512, 512)]
_CPU_SHAPES = [(2, 320, 32, 32)]


def _ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return group_norm(x, _GROUPS, weight, bias, _EPS, True)


def _torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x, _GROUPS, weight, bias, _EPS))


def _inputs(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    x = torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)
    return [x.requires_grad_(), *(torch.randn(shape[1], dtype=dtype, device=device).requires_grad_() for _ in range(2))]


def jobs(device: torch.device) -> Iterator[Job]:
    on_gpu = device.type == "cuda"
    dtype, functions = torch.bfloat16 if on_gpu else torch.float32, with_torch_peers(_ours, _torch, device)
    for shape in _GPU_SHAPES if on_gpu else _CPU_SHAPES:
        input_bytes = torch.Size(shape).numel() * torch.finfo(dtype).bits // 8
        make_inputs = functools.partial(_inputs, shape, dtype, device)
        yield from layer_jobs("group_norm+silu", "x".join(map(str, shape)), functions, make_inputs, 5 * input_bytes)
