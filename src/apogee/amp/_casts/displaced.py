"""Where pickle finds a function that has lost its name: an original during O1, a wrapper afterwards.

Pickle saves a function as a name, and only if that name leads back to it. Saved files refer to this module.
"""

from __future__ import annotations

import importlib
import inspect
from types import FunctionType
from typing import Any, Callable

_functions: dict[str, Any] = {}


def hand_over(module: str, name: str, old: Any, new: Any) -> None:
    """Record that `module.name` was `old` and is now `new`."""
    key = f"{module}.{name}".replace(".", ":")
    if key in _functions and _functions[key] is new:
        del _functions[key]
        new.__module__, new.__qualname__ = module, name
    if isinstance(old, FunctionType) and (old.__module__, old.__qualname__) == (module, name):
        _functions[key] = old
        old.__module__, old.__qualname__ = __name__, key


def _is_foreign(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__package__") != __package__


def under_own_name(lookup: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Have `lookup`, which goes by a function's name and source, see an original as if nothing had replaced it."""

    def wrapper(function: Any) -> Any:
        original = inspect.unwrap(function, stop=_is_foreign)
        if getattr(original, "__module__", None) != __name__:
            return lookup(original)
        key = original.__qualname__
        original.__module__ = key.rpartition(":")[0].replace(":", ".")
        try:
            return lookup(original)
        finally:
            original.__module__ = __name__

    return wrapper


def __getattr__(key: str) -> Any:
    *path, name = key.split(":")
    if not path:
        raise AttributeError(f"module {__name__!r} has no attribute {key!r}")
    return _functions.get(key) or getattr(importlib.import_module(".".join(path)), name)
