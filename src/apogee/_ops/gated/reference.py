"""activation(gate) * up. Without `up`, `gate` holds both, as the halves of its last dimension."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype

SILU, GELU, GELU_TANH = range(3)
ACTIVATIONS = {"silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH}
_LINEAR, _CUBIC = (
    2 * math.sqrt(2 / math.pi),
    2 * math.sqrt(2 / math.pi) * 0.044715,
)  # as (1 + tanh(z)) / 2 = sigmoid(2z)


def _widened(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    wide, half = compute_dtype([gate.dtype]), gate.shape[-1] // 2
    return (gate[..., :half].to(wide), gate[..., half:].to(wide)) if up is None else (gate.to(wide), up.to(wide))


def _share(x: Tensor, activation: int) -> Tensor:
    """Each activation is x times this."""
    if activation == GELU:
        return (1 + (x * math.sqrt(0.5)).erf()) / 2
    return (x if activation == SILU else x * (_LINEAR + _CUBIC * x * x)).sigmoid()


def forward(gate: Tensor, up: Tensor | None, activation: int) -> tuple[Tensor]:
    x, factor = _widened(gate, up)
    return ((x * _share(x, activation) * factor).to(gate.dtype).contiguous(),)


def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: int, recomputes: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients, and if it `recomputes` the output too."""
    x, factor = _widened(gate, up)
    share, grad = _share(x, activation), dy.to(x.dtype)
    if activation == GELU:
        rise = (x * x / -2).exp() / math.sqrt(2 * math.pi)
    else:
        rise = share * (1 - share) * (1 if activation == SILU else _LINEAR + 3 * _CUBIC * x * x)
    found = [(each * grad).to(gate.dtype).contiguous() for each in ((share + x * rise) * factor, x * share)]
    output = (x * share * factor).to(gate.dtype).contiguous() if recomputes else None
    return (torch.cat(found, -1), None, output) if up is None else (found[0], found[1], output)
