from __future__ import annotations

import torch

from apogee._runtime.versions import autocast_dtype
from apogee.ops.autocast import cast_if_autocast_enabled as _cast_if_autocast_enabled

__all__ = ["_cast_if_autocast_enabled"]


def _get_autocast_dtypes() -> list[torch.dtype]:
    lacks_bfloat16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported()
    return [torch.half] if lacks_bfloat16 else [torch.half, torch.bfloat16]


def _get_current_dtype(dtype: torch.dtype | None = None) -> torch.dtype:
    return autocast_dtype("cuda") or dtype or torch.float
