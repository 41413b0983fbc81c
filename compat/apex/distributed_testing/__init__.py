"""Base classes for tests that run on several ranks."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["DistributedTestBase", "NcclDistributedTestBase", "UccDistributedTestBase"]


def __getattr__(name: str) -> Any:
    """The classes load on first use, because torch's test framework changes global settings when it is imported."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.distributed_test_base"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
