"""Some clients catch only ModuleNotFoundError, which `from package import absent_module` would not raise."""

from __future__ import annotations

import importlib
from typing import Any, Callable


def importing_getattr(package: str, submodules: str) -> Callable[[str], Any]:
    """A package's `__getattr__` that imports these submodules of Apex, so that an absent one raises that error."""

    def get(name: str) -> Any:
        if name in submodules.split():
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
