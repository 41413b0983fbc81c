"""Whether Apogee has a name. Our own modules are asked, so the answer cannot go stale."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any, NamedTuple

from apogee.cli import compatibility, distributions

_MISSING = object()
_OUR_PACKAGES = {*compatibility.SHIPPED_PACKAGES, "apogee"}
_MET_BY_OUR_METADATA = ("", "==0.1", "=0.1", ">=0.1", "==0.1.0", ">=0.1.0", "~=0.1")


class Name(NamedTuple):
    """A module to import, and the attributes to read from it. `apex.amp._amp_state` is one thing or the other."""

    module: str
    attributes: tuple[str, ...] = ()


class Verdict(NamedTuple):
    name: str  # without the attributes of a class or another object, which are not checked
    instead: str | None = None  # None if the name is supported
    missing: str = ""  # the first part of the name that is
    error: str = ""  # what an import statement then raises
    is_module: bool = False


@functools.lru_cache(maxsize=None)
def judge(name: Name) -> Verdict:
    whole = ".".join([name.module, *name.attributes])
    try:
        return _look_up(name, whole)
    except ModuleNotFoundError as error:  # The module is ours, but needs another package.
        return Verdict(whole, f"it once `{error.name}` is installed", error="ModuleNotFoundError")


def _look_up(name: Name, whole: str) -> Verdict:
    parts = name.module.split(".")
    found: Any = None
    for count, part in enumerate(parts, 1):
        found = _import(".".join(parts[:count]))
        if found is _MISSING:
            return _absent(whole, part, "ModuleNotFoundError")
    for count, attribute in enumerate(name.attributes):
        if not _is_ours(found):
            return Verdict(".".join([*parts, *name.attributes[:count]]))
        owner, found = found, getattr(found, attribute, _MISSING)
        found = _import(f"{owner.__name__}.{attribute}") if found is _MISSING else found
        if found is _MISSING:
            return _absent(whole, attribute, _error_of_from_import(owner, attribute))
    return Verdict(whole, is_module=_is_ours(found))


def _is_ours(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _OUR_PACKAGES


def _absent(name: str, missing: str, error: str) -> Verdict:
    instead = compatibility.replacement(name) or "a public name; docs/compatibility.md lists the modules"
    return Verdict(name, instead, missing, error)


def _import(module: str) -> Any:
    # What the table has as absent is not tried, since that could run a left-over binary.
    if compatibility.replacement(module) is not None or not module.rpartition(".")[2].isidentifier():
        return _MISSING
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return _MISSING


def _error_of_from_import(module: ModuleType, attribute: str) -> str:
    """Some packages of ours raise the narrower error, for the clients that catch no other."""
    try:
        __import__(module.__name__, fromlist=[attribute])
    except ModuleNotFoundError:
        return "ModuleNotFoundError"
    return "ImportError"


def judge_distribution(demand: str) -> Verdict:
    """For a program or an installer that asks for the distribution `apex`, at the version or URL `demand`."""
    name = "the distribution apex"
    if demand not in _MET_BY_OUR_METADATA:
        return Verdict(name, "`apogee-torch` in its place, or else another Apex gets installed")
    if any(map(distributions.is_our_metadata, distributions.called("apex", sys.path)[:1])):
        return Verdict(name)
    return Verdict(
        name, "`apogee-torch` in its place, or run `pip install ./packaging/apex-metadata` in Apogee's clone"
    )
