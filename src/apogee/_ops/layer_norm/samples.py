"""Sample calls of the norms."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from apogee._ops.layer_norm import norm
from apogee._ops.sample import Maker, Sample, Timed, bytes_of

_EPS = 1e-5
_CHECKED = [(3, 8), (37, 128), (5, 1001), (3, 5120), (2, 16384), (2, 40000)]
_SHAPES = [(512, 768), (65536, 768), (32768, 4096), (16384, 8192), (8192, 16384), (524288, 128)]
_SHAPES += [(65536, 1000), (16384, 5120), (8192, 12288)]
_ON_GPU = [Timed(f"{rows}x{width}", (rows, width)) for rows, width in _SHAPES]
_ON_GPU += [
    Timed(f"{rows}x{width}-fp32", (rows, width), torch.float32) for rows, width in [(32768, 768), (16384, 4096)]
]


def _inputs(make: Maker, rows: int, width: int) -> list[Tensor]:
    weight = (make.values(width).square() + 0.5).requires_grad_()
    return [make.leaf(rows, width), weight, make.leaf(width, scale=0.25)]


def _torchs_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    if hasattr(functional, "rms_norm"):
        return functional.rms_norm(x, weight.shape, weight, _EPS)
    return x * (x.square().mean(-1, keepdim=True) + _EPS).rsqrt() * weight


def _moved(x: Tensor, *parameters: Tensor) -> tuple[int, int]:
    return 2 * bytes_of(x), 5 * bytes_of(x)


_LAYER_NORM = Sample(
    "layer_norm",
    lambda x, weight, bias: norm(x, weight, bias, x.shape[1:], _EPS, False, False, x.dtype, x.dtype),
    lambda x, weight, bias: functional.layer_norm(x, x.shape[1:], weight, bias, _EPS),
    _inputs,
    _CHECKED,
    _moved,
    _ON_GPU,
    [(4096, 768)],
)
_RMS_NORM = _LAYER_NORM._replace(
    name="rms_norm",
    ours=lambda x, weight: norm(x, weight, None, x.shape[1:], _EPS, True, False, x.dtype, x.dtype),
    torchs=_torchs_rms_norm,
    inputs=lambda *args: _inputs(*args)[:2],
)
SAMPLES = [
    _LAYER_NORM,
    _RMS_NORM,
    _RMS_NORM._replace(
        name="rms_norm_plus_one",
        ours=lambda x, weight: norm(x, weight, None, x.shape[1:], _EPS, True, True, x.dtype, x.dtype),
        torchs=lambda x, weight: _torchs_rms_norm(x, 1 + weight),
        checked=_CHECKED[:1],
        on_gpu=[Timed("32768x2304", (32768, 2304))],
        on_cpu=(),
    ),
]
