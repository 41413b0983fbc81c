"""The bound on the memory of high derivatives."""

from __future__ import annotations

import os

_VARIABLE = "APOGEE_DET_MAX_GIB"
_DEFAULT_GIB = 2.0


def check_memory(size: int, purpose: str, cure: str) -> None:
    """Refuse `size` bytes of working memory if they are over the limit."""
    setting = os.environ.get(_VARIABLE) or _DEFAULT_GIB
    try:
        limit = float(setting)
    except ValueError:
        raise ValueError(f"{_VARIABLE} must be a number of GiB, but is {setting!r}") from None
    if not size / 2**30 <= limit:
        raise RuntimeError(
            f"{purpose} needs about {size / 2**30:.3g} GiB, and the limit is {limit:g} GiB. "
            f"{cure}, or raise the limit with the environment variable {_VARIABLE}."
        )
