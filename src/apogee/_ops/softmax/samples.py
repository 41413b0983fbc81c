"""Sample calls of softmax, on the scores of attention."""

from __future__ import annotations

from torch import Tensor

from apogee._ops.sample import Maker, Sample, Timed, bytes_of
from apogee._ops.softmax import softmax
from apogee._ops.softmax.reference import future_keys

_SCALE = 0.125


def _causal_inputs(make: Maker, *shape: int) -> list[Tensor]:
    x = make.leaf(*shape, scale=1 / _SCALE)
    return [x, x.bool() if x.is_meta else future_keys(x)]


def _masked_inputs(make: Maker, batch: int, heads: int, queries: int, keys: int) -> list[Tensor]:
    draws = make.labels(5, batch, 1, queries, keys)
    draws[..., 0] = 1  # torch's form has no zeros for a row that is wholly hidden
    return [make.leaf(batch, heads, queries, keys, scale=1 / _SCALE), draws == 0]


_CAUSAL = Sample(
    "causal-softmax",
    lambda x, future: softmax(x, None, _SCALE, True),
    lambda x, hidden: (x * _SCALE).masked_fill(hidden, -10000.0).softmax(-1),
    _causal_inputs,
    [(2, 1, 3, 3), (1, 2, 11, 2048), (1, 1, 3, 16392)],
    lambda x, future: (None, bytes_of(x) * 7 // 2),  # half of each read is hidden
    [Timed("64x2048x2048", (4, 16, 2048, 2048))],
    [(2, 4, 256, 256)],
    keeps_output=True,
)
SAMPLES = [
    _CAUSAL,
    _CAUSAL._replace(
        name="masked-softmax",
        ours=lambda x, mask: softmax(x, mask, _SCALE, False),
        inputs=_masked_inputs,
        checked=[(2, 2, 2, 3), (2, 2, 3, 2048), (1, 1, 2, 16392)],
        moved_bytes=lambda x, mask: (None, 5 * bytes_of(x) + bytes_of(mask)),
    ),
]
