"""Some clients catch only ModuleNotFoundError, which `from package import absent_module` would not raise."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable, Collection


def importing_getattr(package: str, lazy_submodules: Collection[str] = (), **homes: str) -> Callable[[str], Any]:
    """A package's `__getattr__` that imports its lazy submodules, and whatever an import statement asks for.

    `homes` gives, for other lazy names, the submodule that defines them.
    """

    def get(name: str) -> Any:
        if name in homes:
            return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        # `hasattr` needs an AttributeError, and no exception can be both, so the caller decides.
        importing = sys._getframe(1).f_code.co_name == "_handle_fromlist" and not name.startswith("__")
        if importing or name in lazy_submodules:
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
