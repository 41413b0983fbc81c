"""The transducer loss, at the size of a speech model with a vocabulary of word pieces."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Iterator

import torch

from apogee.cli.bench.job import Job, installed
from apogee.cli.bench.layers import Function, layer_jobs
from apogee.nn.transducer import TransducerLoss

_GPU_SHAPE, _CPU_SHAPE = (32, 200, 64, 1024), (2, 40, 12, 128)


def _inputs(shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    batch, frames, positions, classes = shape
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    label = torch.randint(1, classes, (batch, positions - 1), dtype=torch.int32, device=device)
    return x, label, label.new_full((batch,), frames), label.new_full((batch,), positions - 1), 0


def jobs(device: torch.device) -> Iterator[Job]:
    # torchaudio takes no bfloat16.
    shape, dtype = (_GPU_SHAPE, torch.float16) if device.type == "cuda" else (_CPU_SHAPE, torch.float32)
    functions: dict[str, Function] = {"apogee": TransducerLoss()}
    if installed("torchaudio"):
        peer = getattr(importlib.import_module("torchaudio.functional"), "rnnt_loss", None)
        if peer is not None:
            functions["torchaudio"] = functools.partial(peer, reduction="none")
    floor = 3 * torch.Size(shape).numel() * torch.finfo(dtype).bits // 8
    make_inputs = functools.partial(_inputs, shape, dtype, device)
    yield from layer_jobs("transducer-loss", "x".join(map(str, shape)), functions, make_inputs, floor)
