"""Moving lists of tensors: on a GPU in one launch, if all pairs have equal strides."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apogee._runtime.versions import TORCH


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """None of them may be empty, which spoils the call on older torches."""
    if targets and TORCH >= (2, 1):
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def zero_all(targets: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_zero_(list(targets))
