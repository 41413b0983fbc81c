"""Other libraries' forms of our samples. Each joins the benchmark if it is installed."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable

import torch

from apogee.cli.bench.job import installed


@functools.lru_cache(maxsize=None)
def _liger(name: str) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), "liger_" + name)


def _rnnt_loss(*inputs: Any) -> Any:
    return importlib.import_module("torchaudio.functional").rnnt_loss(*inputs, reduction="none")


_LIGER: dict[str, Callable[..., Any]] = {
    "layer_norm": lambda x, weight, bias: _liger("layer_norm")(x, weight, bias, 1e-5),
    "rms_norm": lambda x, weight: _liger("rms_norm")(x, weight, 1e-5),
    "cross_entropy": lambda logits, labels: _liger("cross_entropy")(logits, labels),
    "rotary_pair": lambda query, key, cos, sin: _liger("rope")(query, key, cos[0], sin[0]),
    "gated_silu": lambda gate, up: _liger("swiglu")(gate, up),
    "linear_cross_entropy": lambda *inputs: _liger("fused_linear_cross_entropy")(*inputs),
}


def peers_of(sample: str, device: torch.device) -> dict[str, Callable[..., Any]]:
    if sample in _LIGER and device.type == "cuda" and installed("liger_kernel"):
        return {"Liger": _LIGER[sample]}
    return {"torchaudio": _rnnt_loss} if sample == "transducer-loss" and installed("torchaudio") else {}
