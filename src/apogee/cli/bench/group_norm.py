"""GroupNorm and SiLU on channels-last images, at the sizes of diffusion models."""

from __future__ import annotations

import functools
from typing import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from apogee.cli.bench.job import Call, Job
from apogee.ops.group_norm import group_norm
from apogee.runtime.versions import TORCH

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

_GROUPS, _EPS = 32, 1e-5
_GPU_SHAPES = [(16, 320, 64, 64), (16, 1280, 16, 16), (4, 128, 512, 512)]
_CPU_SHAPES = [(2, 320, 32, 32)]


def _ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return group_norm(x, _GROUPS, weight, bias, _EPS, True)


def _torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x, _GROUPS, weight, bias, _EPS))


def _setup(layer: Layer, compiled: bool, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Call:
    if compiled:
        layer = torch.compile(layer, dynamic=False)
    x = torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)
    weight, bias = (torch.randn(shape[1], dtype=dtype, device=device, requires_grad=True) for _ in range(2))
    inputs = (x.requires_grad_(), weight, bias)
    grad = torch.randn_like(layer(*inputs))  # in the layout of each contender's own result
    return lambda: torch.autograd.grad(layer(*inputs), inputs, grad)


def jobs(device: torch.device) -> Iterator[Job]:
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    layers = {"apogee": (_ours, False), "torch": (_torch, False)}
    if on_gpu and TORCH >= (2, 0):
        layers["torch.compile"] = (_torch, True)
    for shape in _GPU_SHAPES if on_gpu else _CPU_SHAPES:
        setups = {who: functools.partial(_setup, *layer, shape, dtype, device) for who, layer in layers.items()}
        input_bytes = torch.Size(shape).numel() * torch.finfo(dtype).bits // 8
        yield Job("group-norm+silu", "x".join(map(str, shape)), 5 * input_bytes, setups)
