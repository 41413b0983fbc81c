"""Norm modules in stacks. Alone, a layer's wall time is mostly autograd's thread starting."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Iterator

import torch

from apogee import nn
from apogee.cli.bench.job import Call, Job, installed

_CHAIN, _DEPTH = 40, 12
_SHAPES = [(512, 768), (8192, 768), (4096, 2048), (4096, 4096), (16384, 4096)]


def _chain(contender: str, kind: Any, rows: int, width: int, device: torch.device) -> Call:
    layers: Any = [kind(width, eps=1e-5).to(device, torch.bfloat16) for _ in range(_CHAIN)]
    if contender == "torch.compile":  # `layer.compile()` skips torch's own classes
        layers = [torch.compile(layer, dynamic=False) for layer in layers]
    model, x = torch.nn.Sequential(*layers), torch.randn(rows, width, dtype=torch.bfloat16, device=device)
    leaves = [x.requires_grad_(), *model.parameters()]
    return lambda: torch.autograd.grad(model(x), leaves, x.detach().clone())


def _stack(kind: Any, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Call:
    """A Linear keeps the norm's result anyway, so a norm that needs no more than that halves the activations."""
    layers = [layer for _ in range(_DEPTH) for layer in (kind(width), torch.nn.Linear(width, width))]
    model, x = torch.nn.Sequential(*layers).to(device, dtype), torch.randn(rows, width, dtype=dtype, device=device)
    return lambda: torch.autograd.grad(model(x), list(model.parameters()), x)


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type != "cuda":
        return
    for name, layer in (("layer_norm", "LayerNorm"), ("rms_norm", "RMSNorm")):
        kinds = {"apogee": getattr(nn, "Fused" + layer)}
        if hasattr(torch.nn, layer):
            kinds["torch"] = getattr(torch.nn, layer)
        if hasattr(torch.nn, layer) and hasattr(torch.nn.Module, "compile"):
            kinds["torch.compile"] = kinds["torch"]
        if installed("liger_kernel"):
            liger = getattr(importlib.import_module("liger_kernel.transformers." + name), "Liger" + layer)
            kinds["Liger"] = functools.partial(liger, bias=True) if name == "layer_norm" else liger
        for rows, width in _SHAPES:
            chains = {who: functools.partial(_chain, who, kind, rows, width, device) for who, kind in kinds.items()}
            yield Job(f"{name}-chain", f"{_CHAIN}x{rows}x{width}", _CHAIN * 10 * rows * width, chains, calls=3)
    lean = functools.partial(nn.FusedLayerNorm, memory_efficient=True)
    kinds = {"apogee": lean, "apogee, keeping inputs": nn.FusedLayerNorm, "torch": torch.nn.LayerNorm}
    stacks = {who: functools.partial(_stack, kind, 32768, 1024, torch.bfloat16, device) for who, kind in kinds.items()}
    yield Job("memory_efficient", f"{_DEPTH}x32768x1024", 0, stacks)
