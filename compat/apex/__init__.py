"""NVIDIA Apex's import paths, served by Apogee."""

from __future__ import annotations

import warnings

import torch

from apex import amp, fp16_utils, multi_tensor_apply, normalization, optimizers, parallel


class DeprecatedFeatureWarning(FutureWarning):
    """Programs filter this class by name. Apogee never issues it, because it supports what Apex deprecated."""


def deprecated_warning(msg: str) -> None:
    """Issue the caller's own deprecation warning, on rank 0 only."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank() != 0):
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)
