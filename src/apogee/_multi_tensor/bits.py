"""The portable twins of job.cuh's bit tricks, in wrapping integer arithmetic.

A change to the noise would make a resumed run differ from one that never stopped.
"""

from __future__ import annotations

import functools
import math
from typing import Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.operations import Operation
from apogee._runtime.gpu import C_TYPES
from apogee._runtime.tensors import width_of

FINGERPRINT_RUN = 128  # elements for each fingerprint: four for each thread of a warp
INTEGER_OF_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIX_FACTORS = (0x21F0AAAD, 0x735A2D97)  # a 32-bit hash of low bias, found by the hash-prospector project
_DRAW_FACTOR = 0x2C9277B5  # a congruential step, from the weight's bits to those of each state in turn


def _shifted(bits: Tensor, places: int) -> Tensor:
    """A shift to the right that brings in zeros, although torch's integers have a sign."""
    return (bits >> places).bitwise_and_(2 ** (32 - places) - 1)


def _mix(bits: Tensor) -> Tensor:
    bits = _shifted(bits, 16).bitwise_xor_(bits).mul_(_MIX_FACTORS[0])
    bits = _shifted(bits, 15).bitwise_xor_(bits).mul_(_MIX_FACTORS[1])
    return _shifted(bits, 15).bitwise_xor_(bits)


def noise(labels: Tensor, steps: Tensor | int, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """32 bits for each element of some pieces of rows, end to end."""
    keys = _mix(_mix(labels.int()) + steps)
    places = torch.arange(max(sizes), dtype=torch.int32, device=labels.device)
    pieces = [
        places[:size] + (key + ((start + 2**31) % 2**32 - 2**31) if start else key)
        for key, start, size in zip(keys.unbind(), starts, sizes)
    ]
    return _mix(torch.cat(pieces))


def dithered(values: Tensor, bits: Tensor, draw: int) -> Tensor:
    """Stochastic rounding to bfloat16: add 16 random bits below the last bit that is kept, and cut."""
    for _ in range(draw):
        bits = bits * _DRAW_FACTOR
    values = values.float()
    cut = _shifted(bits, 16).add_(values.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
    return torch.maximum(cut, values.clamp(max=-math.inf), out=cut)  # keeps a NaN, several times as fast as `where`


def fingerprint_count(size: int) -> int:
    return -(-size // FINGERPRINT_RUN)


def fingerprint_factors(device: torch.device) -> Tensor:
    return (_mix(torch.arange(1, FINGERPRINT_RUN + 1, dtype=torch.int32, device=device)) | 1).long()


def fingerprints(values: Tensor, factors: Tensor) -> Tensor:
    """For each run of a vector, a weighted sum of its bits. A change of one element always changes it."""
    bits = values.float().view(torch.int32).long()
    if len(bits) % FINGERPRINT_RUN:
        bits = torch.constant_pad_nd(bits, (0, -len(bits) % FINGERPRINT_RUN))
    return bits.view(-1, FINGERPRINT_RUN).mul_(factors).sum(1)


def join_master(weight: Tensor, remainder: Tensor) -> Tensor:
    """The float32 whose bits are those of the bfloat16 `weight`, shifted up, plus the signed 16 of `remainder`."""
    wide = weight.float()
    master = (wide.view(torch.int32) + remainder.int()).view(torch.float32)
    # A remainder that outlived its weight can carry a zero or an infinity over into the NaNs.
    return torch.where(master.isnan(), wide, master)


def _bits_to_split(master: Tensor) -> Tensor:
    return master.float().view(torch.int32).masked_fill(master.isnan(), 0x7FC00000)  # other NaNs could round to zero


def high_half(master: Tensor) -> Tensor:
    return ((_bits_to_split(master) + 0x8000) & -(2**16)).view(torch.float32)


def low_half(master: Tensor) -> Tensor:
    return _bits_to_split(master).short()


JOINED = Operation("joined", "joined({0}, {1})", None, lambda high, low: join_master(high, low).to(high.dtype))
HIGH_HALF = Operation("high half", "high_half({0})", None, lambda master: high_half(master).to(master.dtype))
LOW_HALF = Operation("low half", "low_half({0})", None, lambda master: low_half(master).to(master.dtype))


def leading_bits(values: Tensor, dtype: torch.dtype, kept: int) -> Tensor:
    """`values` in `dtype`, as integers of that width with all but the first `kept` bytes cleared."""
    size = width_of(dtype)
    return values.to(dtype).view(INTEGER_OF_WIDTH[size]) & -(256 ** (size - kept))


@functools.lru_cache(maxsize=None)
def leading_bytes(dtype: torch.dtype, kept: int) -> Operation:
    """The numbers that `leading_bits` stand for."""
    size = width_of(dtype)
    cuda = f"leading_bytes<{C_TYPES[dtype]}, {C_TYPES[INTEGER_OF_WIDTH[size]]}, {size - kept}>({{0}})"
    return Operation("leading bytes", cuda, None, lambda x: leading_bits(x, dtype, kept).view(dtype).to(x.dtype))
