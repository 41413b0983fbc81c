"""Sample calls of rotary embedding, in the layouts of Megatron and of transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops.rotary import rotate
from apogee._ops.sample import Maker, Sample, Timed, bytes_of


def _by_torch(t: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = t.chunk(2, -1)
    return t * cos.to(t.dtype) + torch.cat([-second, first], -1) * sin.to(t.dtype)


def _tables(make: Maker, *shape: int) -> tuple[Tensor, Tensor]:
    angles = torch.randn(shape, device=make.device)
    return angles.cos(), angles.sin()


def _pair(make: Maker, batch: int, length: int, heads: int, key_heads: int, features: int) -> list[Tensor]:
    pair = [make.values(batch, length, each, features).transpose(1, 2).requires_grad_() for each in (heads, key_heads)]
    return [*pair, *_tables(make, 1, 1, length, features)]


def _moved(*inputs: Any) -> tuple[None, int]:
    return None, 4 * sum(bytes_of(each) for each in inputs if each.requires_grad)


SAMPLES = [
    Sample(
        "rotary",
        lambda t, cos, sin: rotate(t, None, cos, sin, None, 1, (0, 1, 2), False)[0],
        _by_torch,
        lambda make, *shape: [make.leaf(*shape), *_tables(make, shape[0], 1, 1, shape[3])],
        [(2, 2, 1, 4), (5, 2, 9, 128)],
        _moved,
        [Timed("4096x8x32x128", (4096, 8, 32, 128))],
        [(256, 2, 8, 64)],
    ),
    Sample(
        "rotary_pair",
        lambda query, key, cos, sin: rotate(query, key, cos, sin, None, 1, (0, 2, 1), False),
        lambda query, key, cos, sin: (_by_torch(query, cos, sin), _by_torch(key, cos, sin)),
        _pair,
        [(1, 2, 2, 1, 4), (2, 5, 14, 7, 64)],
        _moved,
        [Timed("8x8192x(32+8)x64", (8, 8192, 32, 8, 64))],
    ),
]
