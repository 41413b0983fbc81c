"""The parts of `apex.transformer` that Apogee serves."""

from __future__ import annotations

import importlib
from typing import Any

from apex.transformer.enums import AttnMaskType, AttnType, LayerType

_SUBMODULES = ("amp", "functional", "layers", "parallel_state", "pipeline_parallel", "tensor_parallel", "utils")


def __getattr__(name: str) -> Any:
    """Clients that probe for a submodule catch only ModuleNotFoundError, which `from ... import` would not raise."""
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
