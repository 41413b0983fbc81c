"""NVIDIA Apex's import paths, served by Apogee."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import torch

from apex._probing import importing_getattr

if TYPE_CHECKING:
    from apex import amp, fp16_utils, multi_tensor_apply, normalization, optimizers, parallel, transformer

__all__ = ["amp", "fp16_utils", "multi_tensor_apply", "normalization", "optimizers", "parallel", "transformer"]
# Many libraries import apex only to see whether it is there, so each subpackage loads on first use.
__getattr__ = importing_getattr(__name__, __all__, RankInfoFormatter="_logging", _library_root_logger="_logging")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class DeprecatedFeatureWarning(FutureWarning):
    """Programs filter this class by name. Apogee never issues it, because it supports what Apex deprecated."""


def deprecated_warning(msg: str) -> None:
    """Issue the caller's own deprecation warning, on rank 0 only."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank() != 0):
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)


def check_cudnn_version_and_warn(global_option: str, required_cudnn_version: int) -> bool:
    """Whether torch has a cuDNN of at least that version. If not, a warning names the feature that needs it."""
    found = torch.backends.cudnn.version() if torch.backends.cudnn.is_available() else None
    if found is not None and found >= required_cudnn_version:
        return True
    warnings.warn(
        f"`{global_option}` needs cuDNN {required_cudnn_version}, and torch has {found or 'none'}.", stacklevel=2
    )
    return False
