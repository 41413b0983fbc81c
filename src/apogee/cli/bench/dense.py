"""The MLP and the dense layers, beside the same layers from torch.nn."""

from __future__ import annotations

import functools
from typing import Callable, Iterator, Sequence

import torch
from torch import nn

from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job
from apogee.nn.dense import FusedDense, FusedDenseGeluDense
from apogee.nn.mlp import MLP

_MLP_SIZES = (480, 1024, 1024, 512, 256, 1)
Build = Callable[..., nn.Module]


def _our_mlp(*sizes: int) -> nn.Module:
    return MLP(sizes)


def _torch_mlp(*sizes: int) -> nn.Module:
    return nn.Sequential(*(part for pair in zip(sizes, sizes[1:]) for part in (nn.Linear(*pair), nn.ReLU(True))))


def _torch_gelu(width: int, hidden: int, height: int) -> nn.Module:
    gelu = nn.GELU("tanh") if TORCH >= (1, 12) else nn.GELU()
    return nn.Sequential(nn.Linear(width, hidden), gelu, nn.Linear(hidden, height))


def _setup(build: Build, batch: int, sizes: Sequence[int], device: torch.device) -> Call:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model = build(*sizes).to(device, dtype)
    x = torch.randn(batch, sizes[0], dtype=dtype, device=device, requires_grad=True)
    grad, leaves = torch.randn(batch, sizes[-1], dtype=dtype, device=device), (x, *model.parameters())
    return lambda: torch.autograd.grad(model(x), leaves, grad)


def jobs(device: torch.device) -> Iterator[Job]:
    def job(name: str, ours: Build, theirs: Build, batch: int, *sizes: int) -> Job:
        builds = {"apogee": ours, "torch": theirs}
        setups = {who: functools.partial(_setup, build, batch, sizes, device) for who, build in builds.items()}
        size = str(batch) if name == "mlp" else "x".join(map(str, (batch, *sizes)))
        return Job(f"{name}-fwd+bwd", size, 0, setups)

    on_gpu = device.type == "cuda"
    for batch in (1024, 65536) if on_gpu else (64,):
        yield job("mlp", _our_mlp, _torch_mlp, batch, *_MLP_SIZES)
    for batch, width in [(512, 256), (16384, 1024)] if on_gpu else [(64, 128)]:
        yield job("dense", FusedDense, nn.Linear, batch, width, 4 * width)
        yield job("dense-gelu-dense", FusedDenseGeluDense, _torch_gelu, batch, width, 4 * width, width)
