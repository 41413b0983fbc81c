"""Apogee: fused optimizers and layers for PyTorch, with NVIDIA Apex's interface and nothing to build."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from apogee import _old_names

if TYPE_CHECKING:
    from apogee import amp, distributed, linalg, nn, optim, testing
    from apogee._patch import patch, unpatch
    from apogee._runtime.backend import backend

__version__ = "0.2.0"
__all__ = ["amp", "backend", "distributed", "linalg", "nn", "optim", "patch", "testing", "unpatch"]
_HOMES = {"backend": "_runtime.backend", "patch": "_patch", "unpatch": "_patch"}

_old_names.register()


def __getattr__(name: str) -> Any:
    """Each part loads on first use."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"apogee.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"apogee.{name}")
    raise AttributeError(f"module 'apogee' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
