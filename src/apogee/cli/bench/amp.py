"""All that mixed precision adds to a step outside the model: unscaling, the check, the update and the copies."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from apogee import amp, optim
from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job
from apogee.cli.bench.models import PARAMETER_LISTS, Shapes


def _model(shapes: Shapes, device: torch.device) -> Any:
    return nn.ParameterList(nn.Parameter(torch.randn(shape, device=device)) for shape in shapes)


def _backward(params: list[Tensor], grads: list[Tensor]) -> None:
    """Stands in for the backward, which is the same for all contenders."""
    for param, grad in zip(params, grads):
        param.grad = grad


def _ours(level: str, shapes: Shapes, device: torch.device) -> Call:
    model = _model(shapes, device)
    optimizer = optim.FusedAdam(model.parameters(), lr=1e-4)
    # The casts are no part of this job, and would reach the jobs after it.
    amp.initialize(model, optimizer, opt_level=level, patch_torch_functions=False, verbosity=0)
    params, loss = list(model.parameters()), torch.zeros((), device=device)
    grads = [torch.randn_like(param) for param in params]
    masters = optimizer._amp_step.masters  # type: ignore[attr-defined]

    def call() -> None:
        masters.were_fetched = True  # the forward's work, like autocast's copies of the weights
        with amp.scale_loss(loss, optimizer):
            _backward(params, grads)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return call


def _grad_scaler(shapes: Shapes, device: torch.device) -> Call:
    params, loss = list(_model(shapes, device)), torch.zeros((), device=device)
    optimizer, scaler = torch.optim.AdamW(params, lr=1e-4, fused=True), torch.amp.GradScaler(device.type)
    grads = [torch.randn_like(param) for param in params]

    def call() -> None:
        scaler.scale(loss)
        _backward(params, grads)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)

    return call


def jobs(device: torch.device) -> Iterator[Job]:
    size = "gpt2-124M" if device.type == "cuda" else "resnet50"
    shapes = PARAMETER_LISTS[size]
    count = sum(torch.Size(shape).numel() for shape in shapes)
    peers = {"torch fused": functools.partial(_grad_scaler, shapes, device)} if TORCH >= (2, 4) else {}
    # O1 unscales in place (8 bytes) before AdamW (28). O2 unscales into the masters (6), and writes the model too (2).
    for level in ("O1", "O2"):
        yield Job(
            f"amp-{level}", size, 36 * count, {"apogee": functools.partial(_ours, level, shapes, device), **peers}
        )
