"""Whether Apogee has a name. Our own modules are asked, so the answer cannot go stale."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any, NamedTuple

from apogee.cli import compatibility
from apogee.cli.check.uses import Name


class Verdict(NamedTuple):
    name: str  # without the attributes of a class or another object, which are not checked
    instead: str | None  # None if the name is supported


_MISSING = object()


@functools.lru_cache(maxsize=None)
def judge(name: Name) -> Verdict:
    path, found = name.module, _import(name.module)
    for attribute in name.attributes:
        if isinstance(found, ModuleType):
            found = vars(found)[attribute] if attribute in vars(found) else _import(f"{found.__name__}.{attribute}")
        elif found is not _MISSING:
            break
        path = f"{path}.{attribute}"
    if found is not _MISSING:
        return Verdict(path, None)
    return Verdict(path, compatibility.replacement(path) or "a public name; docs/compatibility.md lists the modules")


def _import(module: str) -> Any:
    # What the table has as absent is not tried, since that could run a left-over binary.
    if compatibility.replacement(module) is not None:
        return _MISSING
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return _MISSING
