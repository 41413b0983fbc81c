"""LayerNorm and RMSNorm, called as modules."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Iterator

import torch
from torch import Tensor

from apogee import nn
from apogee.cli.bench.job import Call, Job, installed
from apogee.cli.bench.layers import Function, layer_jobs, with_torch_peers

_SHAPES = [(512, 768), (65536, 768), (32768, 4096), (16384, 8192), (8192, 16384), (524288, 128)]
# These keep the launch table honest: it was not fitted to the shapes above alone.
_OTHERS = [(65536, 1000, torch.bfloat16), (16384, 5120, torch.bfloat16), (8192, 12288, torch.bfloat16)]
_OTHERS += [(32768, 768, torch.float32), (16384, 4096, torch.float32)]
_DEPTH = 12


def _inputs(kinds: dict[str, Any], rows: int, width: int, dtype: torch.dtype, device: torch.device) -> list[Any]:
    """The input, each contender's module, and the parameters, which the modules share."""
    modules = {who: kind(width, eps=1e-5).to(device, dtype) for who, kind in kinds.items()}
    parameters = dict(modules["torch"].named_parameters())
    for module in modules.values():
        for name, parameter in parameters.items():
            setattr(module, name, parameter)
    return [torch.randn(rows, width, dtype=dtype, device=device, requires_grad=True), modules, *parameters.values()]


def _calling(who: str) -> Function:
    def call(x: Tensor, modules: dict[str, Any], *parameters: Tensor) -> Tensor:
        return modules[who](x)

    return call


def _stack(kind: Any, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Call:
    """A Linear keeps the norm's result anyway, so a norm that needs no more than that halves the activations."""
    layers = [layer for _ in range(_DEPTH) for layer in (kind(width), torch.nn.Linear(width, width))]
    model, x = torch.nn.Sequential(*layers).to(device, dtype), torch.randn(rows, width, dtype=dtype, device=device)
    return lambda: torch.autograd.grad(model(x), list(model.parameters()), x)


def jobs(device: torch.device) -> Iterator[Job]:
    on_gpu = device.type == "cuda"
    cases = [(*shape, torch.bfloat16) for shape in _SHAPES] + _OTHERS if on_gpu else [(4096, 768, torch.float32)]
    for name, layer in (("layer_norm", "LayerNorm"), ("rms_norm", "RMSNorm")):
        if not hasattr(torch.nn, layer):
            continue
        kinds = {"apogee": getattr(nn, "Fused" + layer), "torch": getattr(torch.nn, layer)}
        functions = with_torch_peers(_calling("apogee"), _calling("torch"), device)
        if on_gpu and installed("liger_kernel"):
            liger = getattr(importlib.import_module("liger_kernel.transformers." + name), "Liger" + layer)
            kinds["Liger"] = functools.partial(liger, bias=True) if name == "layer_norm" else liger
            functions["Liger"] = _calling("Liger")
        for rows, width, dtype in cases:
            size = f"{rows}x{width}" + ("-fp32" if dtype is torch.float32 else "")
            input_bytes = rows * width * torch.finfo(dtype).bits // 8
            make_inputs = functools.partial(_inputs, kinds, rows, width, dtype, device)
            yield from layer_jobs(name, size, functions, make_inputs, 5 * input_bytes, 2 * input_bytes)
    if on_gpu:
        lean = functools.partial(nn.FusedLayerNorm, memory_efficient=True)
        kinds = {"apogee": lean, "apogee, keeping inputs": nn.FusedLayerNorm, "torch": torch.nn.LayerNorm}
        stacks = {
            who: functools.partial(_stack, kind, 32768, 1024, torch.bfloat16, device) for who, kind in kinds.items()
        }
        yield Job("memory_efficient", f"{_DEPTH}x32768x1024", 0, stacks)
