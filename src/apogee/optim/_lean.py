"""Lean state: which dtypes it can have, and the counter behind its stochastic rounding."""

from __future__ import annotations

from typing import Any

import torch

from apogee.ops.vector_norm import home_device
from apogee.optim._cohort import Cohort
from apogee.runtime.rules import Dither, PerTensor
from apogee.runtime.table import index_tensor

# Large and odd, so that the labels of different groups and shards lie far apart in 32 bits.
_GROUP_STRIDE, _SHARD_STRIDE = 0x9E3779B1, 0x85EBCA6B


def checked_state_dtype(dtype: Any) -> torch.dtype | None:
    if dtype not in (None, torch.bfloat16, torch.float32):
        why = " Small moments would underflow in float16." if dtype is torch.float16 else ""
        raise ValueError(f"state_dtype must be torch.bfloat16, torch.float32 or None, not {dtype!r}.{why}")
    return dtype


def dither_for(cohort: Cohort) -> Dither:
    """A parameter's bits depend only on what replicas and checkpoints agree on: its place, and its group's step."""
    first, spread = cohort.group_index * _GROUP_STRIDE, cohort.plan.spread
    labels = [first + position for position in cohort.members.positions]
    if spread is not None:
        labels = [label + shard * _SHARD_STRIDE for label, shard in zip(labels, spread.shard_numbers)]
    return Dither(PerTensor(index_tensor(labels, home_device(cohort.plan))), cohort.group["step"])
