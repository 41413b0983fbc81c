"""Optimizer steps and clipping, on the parameter lists of real models."""

from __future__ import annotations

import functools
import importlib
import itertools
from typing import Any, Callable, Iterator, List

import torch
from torch import Tensor

from apogee import optim
from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job, installed
from apogee.cli.bench.models import PARAMETER_LISTS, Shapes

Build = Callable[[List[Tensor]], Call]

_ADAMW = dict(lr=1e-4, weight_decay=0.1)
_SGD = dict(lr=1e-4, momentum=0.9, weight_decay=1e-4)
# Optimizers that are compared if they are installed: contender, module, class
_OTHER_ADAMWS = (("optimi", "optimi", "AdamW"), ("flashoptim", "flashoptim", "FlashAdamW"))
_SCALED_UP = ("unscale+clip+adamw", "adamw-lean")  # these also show what ten times the tensors cost


class _Lion(optim.FormulaOptimizer):
    @staticmethod
    def update(
        param: Tensor, grad: Tensor, exp_avg: Tensor, *, lr: float, betas: Any = (0.9, 0.99), weight_decay: float
    ) -> tuple[Tensor, Tensor]:
        beta1, beta2 = betas
        direction = (beta1 * exp_avg + (1 - beta1) * grad).sign()
        return param - lr * (direction + weight_decay * param), beta2 * exp_avg + (1 - beta2) * grad


def _stepping(kind: Callable[..., Any], **options: Any) -> Build:
    return lambda params: kind(params, **options).step


def _clipping(clip: Callable[..., Any], active: bool) -> Build:
    def build(params: list[Tensor]) -> Call:
        # A limit that keeps falling leaves something to clip on every call.
        limits = (0.99**call if active else 1e30 for call in itertools.count())
        return lambda: clip(params, next(limits))

    return build


def _scaled(kind: Callable[..., Any], one_pass: bool, **options: Any) -> Build:
    def build(params: list[Tensor]) -> Call:
        optimizer = kind(params, **options)
        scaler = torch.amp.GradScaler(params[0].device.type, init_scale=1.0)
        scaler.scale(params[0].new_zeros(()))  # creates the scale

        def call() -> None:
            if not one_pass:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            scaler.step(optimizer)
            scaler.update()

        return call

    return build


def _from_torch(kind: Callable[..., Any], on_gpu: bool, **options: Any) -> dict[str, Build]:
    peers = {"torch fused": _stepping(kind, fused=True, **options)} if TORCH >= (2, 4) else {}
    return peers if peers and on_gpu else {**peers, "torch": _stepping(kind, **options)}


def _recipes(on_gpu: bool) -> Iterator[tuple[str, int, torch.dtype, dict[str, Build]]]:
    """Name, the fewest bytes moved for each parameter, dtype, contenders."""
    adamw = {"apogee": _stepping(optim.FusedAdam, **_ADAMW), **_from_torch(torch.optim.AdamW, on_gpu, **_ADAMW)}
    yield "adamw", 28, torch.float32, adamw
    if TORCH >= (2, 4):
        one_pass = _scaled(optim.FusedAdam, True, max_grad_norm=1.0, **_ADAMW)
        three_parts = _scaled(torch.optim.AdamW, False, fused=True, **_ADAMW)
        yield "unscale+clip+adamw", 32, torch.float32, {"apogee": one_pass, "torch fused": three_parts}
    clips = {"apogee": optim.clip_grad_norm_, "torch": torch.nn.utils.clip_grad_norm_}
    yield "clip", 12, torch.float32, {name: _clipping(clip, True) for name, clip in clips.items()}  # type: ignore[arg-type]
    yield "clip-idle", 4, torch.float32, {name: _clipping(clip, False) for name, clip in clips.items()}  # type: ignore[arg-type]
    sgd = {"apogee": _stepping(optim.FusedSGD, **_SGD), **_from_torch(torch.optim.SGD, on_gpu, **_SGD)}
    yield "sgd", 20, torch.float32, sgd
    yield "lion", 20, torch.float32, {"apogee": _stepping(_Lion, **_ADAMW)}
    yield "lamb", 44, torch.float32, {"apogee": _stepping(optim.FusedLAMB, lr=1e-4)}
    others = {
        name: _stepping(getattr(importlib.import_module(module), kind), **_ADAMW)
        for name, module, kind in _OTHER_ADAMWS
        if on_gpu and installed(module)
    }
    lean = {"apogee": _stepping(optim.FusedAdam, state_dtype=torch.bfloat16, **_ADAMW)}
    yield "adamw-lean", 14, torch.bfloat16, {**adamw, **lean, **others}
    # Our moments are float32 here, and torch's bfloat16: on a GPU, the floor is the only fair measure.
    yield "adamw-bf16", 22, torch.bfloat16, {"apogee": adamw["apogee"]} if on_gpu else adamw
    if on_gpu:
        lean_sgd = _stepping(optim.FusedSGD, state_dtype=torch.bfloat16, **_SGD)
        yield "sgd-lean", 10, torch.bfloat16, {**sgd, "apogee": lean_sgd}
        masters = _stepping(optim.FusedAdam, capturable=True, master_weights=True, **_ADAMW)
        yield "adamw-masters", 28, torch.bfloat16, {"apogee": masters}


def _setup(build: Build, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> Call:
    params = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return build(params)


def jobs(device: torch.device) -> Iterator[Job]:
    on_gpu = device.type == "cuda"
    for name, bytes_each, dtype, builds in _recipes(on_gpu):
        cases = [(size, shapes, builds) for size, shapes in PARAMETER_LISTS.items()]
        if on_gpu and name in _SCALED_UP:
            cases.append(("20000-small", PARAMETER_LISTS["2000-small"] * 10, {"apogee": builds["apogee"]}))
        for size, shapes, entered in cases:
            count = sum(torch.Size(shape).numel() for shape in shapes)
            if on_gpu or count < 10**8:
                setups = {
                    who: functools.partial(_setup, build, shapes, dtype, device) for who, build in entered.items()
                }
                yield Job(name, size, bytes_each * count, setups)
