"""Sample calls of the dense layers. A size is the batch, and then the widths."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from apogee._ops.dense import dense, dense_gelu_dense, mlp_function
from apogee._ops.dense.reference import RELU
from apogee._ops.sample import Maker, Sample, Size, Timed
from apogee._runtime.versions import TORCH

_MLP_WIDTHS = (480, 1024, 1024, 512, 256, 1)


def _inputs(make: Maker, batch: int, *widths: int) -> list[Tensor]:
    """The input, and each layer's weight and bias."""
    operands = [make.leaf(batch, widths[0])]
    for width, height in zip(widths, widths[1:]):
        operands += make.leaf(height, width, scale=width**-0.5), make.leaf(height, scale=0.25)
    return operands


def _torchs_mlp(x: Tensor, *parameters: Tensor) -> Tensor:
    for weight, bias in zip(parameters[::2], parameters[1::2]):
        x = functional.linear(x, weight, bias).relu_()
    return x


def _torchs_gelu(x: Tensor) -> Tensor:
    if TORCH >= (1, 12):
        return functional.gelu(x, approximate="tanh")
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _timed(*sizes: Size) -> list[Timed]:
    return [Timed("x".join(map(str, size)), size, torch.float16) for size in sizes]


_MLP = Sample(
    "mlp",
    lambda x, *parameters: mlp_function(1, RELU, x, *parameters[::2], *parameters[1::2]),
    _torchs_mlp,
    lambda make, batch, *widths: _inputs(make, batch, *(widths or _MLP_WIDTHS)),
    [(3, 4, 8, 8), (4100, 3, 72, 1)],  # in one launch for each layer, and in two
    on_gpu=_timed((1024,), (65536,)),
    on_cpu=[(64,)],
    multiplies_matrices=True,
    is_registered=False,
)
SAMPLES = [
    _MLP,
    _MLP._replace(
        name="dense",
        ours=dense,
        torchs=lambda *args: functional.linear(*args),
        inputs=_inputs,
        checked=[(3, 4, 8)],
        on_gpu=_timed((512, 256, 1024), (16384, 1024, 4096)),
        on_cpu=[(64, 128, 512)],
    ),
    _MLP._replace(
        name="dense-gelu-dense",
        ours=dense_gelu_dense,
        torchs=lambda x, w1, b1, w2, b2: functional.linear(_torchs_gelu(functional.linear(x, w1, b1)), w2, b2),
        inputs=_inputs,
        checked=[(3, 4, 8, 2), (4100, 3, 72, 2)],
        on_gpu=_timed((512, 256, 1024, 256), (16384, 1024, 4096, 1024)),
        on_cpu=[(64, 128, 512, 128)],
    ),
]
