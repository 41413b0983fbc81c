"""Stochastic rounding to bfloat16: add 16 random bits below the last bit that is kept, and cut.

The bits are a hash of the row's label, the step and the element's place in memory, in wrapping 32-bit arithmetic.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apogee.portable.batch import Batch
from apogee.portable.rows import Column
from apogee.runtime.rules import DRAW_FACTOR, MIX_FACTORS, Dither
from apogee.runtime.tensors import memory_order


def store_dithered(columns: Sequence[Column], results: Sequence[Batch], dither: Dither | None) -> None:
    """Store each result in its column. Without `dither`, or in other dtypes, rounding is to nearest."""
    if dither is not None:
        bits = _random_bits(columns[0].share(dither.labels), dither, [each.numel() for each in results[0].tensors])
        orders = list(map(memory_order, results[0].tensors))  # the weights': a checkpoint forgets the state's own
    for column, result in zip(columns, results):
        if dither is not None:
            result = _rounded(result, orders, _shifted(bits, 16)) if column.dtype is torch.bfloat16 else result
            bits.mul_(DRAW_FACTOR)
        column.store(result)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """A shift to the right that brings in zeros, although torch's integers have a sign."""
    return (bits >> places).bitwise_and_(2 ** (32 - places) - 1)


def _mix(bits: Tensor) -> Tensor:
    bits = _shifted(bits, 16).bitwise_xor_(bits).mul_(MIX_FACTORS[0])
    bits = _shifted(bits, 15).bitwise_xor_(bits).mul_(MIX_FACTORS[1])
    return _shifted(bits, 15).bitwise_xor_(bits)


def _random_bits(labels: Tensor, dither: Dither, sizes: list[int]) -> Tensor:
    """32 for each element of all the rows, end to end."""
    step = dither.step.int() if isinstance(dither.step, Tensor) else int(dither.step)
    keys, places = _mix(_mix(labels.int()) + step), torch.arange(max(sizes), device=labels.device).int()
    return _mix(torch.cat([places[:size] + key for size, key in zip(sizes, keys.unbind())]))


def _rounded(batch: Batch, orders: list[list[int]], noise: Tensor) -> Batch:
    """`batch` with values that bfloat16 holds exactly."""
    ordered = [tensor.permute(order) for tensor, order in zip(batch.tensors, orders)]
    values = torch.cat([tensor.reshape(-1) for tensor in ordered]).float()
    cut = noise.add_(values.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
    parts = torch.where(values.isnan(), values, cut).split([tensor.numel() for tensor in ordered])
    results = [
        part.view(tensor.shape).permute([order.index(dim) for dim in range(len(order))])
        for part, tensor, order in zip(parts, ordered, orders)
    ]
    return Batch(results, batch.foreach)
