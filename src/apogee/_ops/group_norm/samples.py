"""Sample calls of GroupNorm. The timed sizes are those of diffusion models."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from apogee._ops.group_norm import normalize
from apogee._ops.sample import Maker, Sample, Timed, bytes_of

_EPS = 1e-5
_TIMED = [
    Timed("x".join(map(str, shape)), shape) for shape in [(16, 320, 64, 64), (16, 1280, 16, 16), (4, 128, 512, 512)]
]


def _groups(x: Tensor) -> int:
    return math.gcd(x.shape[1], 32)


def _inputs(make: Maker, *shape: int) -> list[Tensor]:
    return [make.leaf(*shape), make.leaf(shape[1]), make.leaf(shape[1])]


def _channels_last_inputs(make: Maker, *shape: int) -> list[Tensor]:
    x, *parameters = _inputs(make, *shape)
    return [x.detach().contiguous(memory_format=torch.channels_last).requires_grad_(), *parameters]


def _torchs(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.group_norm(x, _groups(x), weight, bias, _EPS)


_WITH_SILU = Sample(
    "group_norm+silu",
    lambda x, weight, bias: normalize(x, _groups(x), weight, bias, _EPS, True),
    lambda *args: functional.silu(_torchs(*args)),
    _channels_last_inputs,
    [(2, 6, 3, 2), (1, 1025, 2, 2), (2, 96, 23, 25)],  # tiny; a group too wide to fold in passing; several bands
    lambda x, *parameters: (None, 5 * bytes_of(x)),
    _TIMED,
    [(2, 320, 32, 32)],
)
SAMPLES = [
    _WITH_SILU,
    _WITH_SILU._replace(
        name="contiguous_group_norm",
        ours=lambda x, weight, bias: normalize(x, _groups(x), weight, bias, _EPS, False),
        torchs=_torchs,
        inputs=_inputs,
        checked=[(2, 6, 3, 2), (1, 10, 72, 72)],  # small teams; warps, and several bands
        on_gpu=_TIMED[:2],
    ),
]
