"""Sample calls of the gated activations, at the sizes of Llama 3.2 1B."""

from __future__ import annotations

import math

from torch import Tensor
from torch.nn import functional

from apogee._ops.gated import gated, gated_linear
from apogee._ops.gated.reference import GELU, GELU_TANH, SILU
from apogee._ops.sample import Sample, Timed, bytes_of
from apogee._runtime.versions import TORCH


def _gelu_tanh(x: Tensor) -> Tensor:
    if TORCH >= (1, 12):
        return functional.gelu(x, approximate="tanh")
    return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2


_SILU = Sample(
    "gated_silu",
    lambda gate, up: gated(gate, up, SILU),
    lambda gate, up: functional.silu(gate) * up,
    lambda make, *shape: [make.leaf(*shape, scale=2.0), make.leaf(*shape)],
    [(3, 5), (9, 1000)],
    lambda gate, up: (None, 8 * bytes_of(gate)),
    [Timed("16384x8192", (16384, 8192))],
)
SAMPLES = [
    _SILU,
    _SILU._replace(
        name="gated_gelu",
        ours=lambda gate, up: gated(gate, up, GELU),
        torchs=lambda gate, up: functional.gelu(gate) * up,
        checked=[(3, 8)],
    ),
    _SILU._replace(
        name="gated_gelu_tanh_halves",
        ours=lambda both: gated(both, None, GELU_TANH),
        torchs=lambda both: _gelu_tanh(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
        inputs=lambda make, rows, width: [make.leaf(rows, 2 * width, scale=2.0)],
        moved_bytes=lambda both: (None, 4 * bytes_of(both)),
    ),
    Sample(
        "gated_linear",
        lambda gate, up, weight, bias: gated_linear(gate, up, weight, bias, SILU),
        lambda gate, up, weight, bias: functional.linear(functional.silu(gate) * up, weight, bias),
        lambda make, rows, width, height: [
            *_SILU.inputs(make, rows, width),
            make.leaf(height, width, scale=width**-0.5),
            make.leaf(height),
        ],
        [(3, 8, 4)],
        on_gpu=[Timed("16384x8192x2048", (16384, 8192, 2048))],
        multiplies_matrices=True,
    ),
]
