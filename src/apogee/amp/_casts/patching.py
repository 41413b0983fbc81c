"""Replacing attributes so that each can be put back exactly."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from apogee.amp._casts import displaced
from apogee.amp._casts.compilers import script_builtins
from apogee.amp._casts.rules import Function, Rule

# A name keeps its wrapper from one layer to the next, so that references to it stay current and can be pickled.
_module_wrappers: dict[tuple[ModuleType, str], tuple[Function, Rule, Function]] = {}


def assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set a value that `owner` stores in its own way."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    undo.callback(setattr, owner, name, before)


def wrap(undo: ExitStack, owner: Any, name: str, rule: Rule) -> None:
    """Give `rule` to the function `owner.name`, or to an entry if `owner` is a dict."""
    if isinstance(owner, dict):
        undo.callback(owner.__setitem__, name, owner[name])
        owner[name] = rule(owner[name])
        return

    original = getattr(owner, name)
    if isinstance(owner, ModuleType):
        wrapper = _module_wrapper(owner, name, original, rule)
        displaced.hand_over(owner.__name__, name, original, wrapper)
        undo.callback(displaced.hand_over, owner.__name__, name, wrapper, original)
    else:
        wrapper = rule(original)
    _shadow(undo, owner, name, staticmethod(wrapper) if _takes_no_instance(owner, name) else wrapper)

    builtins = script_builtins()
    if id(original) in builtins:
        builtins[id(wrapper)] = builtins[id(original)]
        undo.callback(builtins.pop, id(wrapper), None)


def _module_wrapper(module: ModuleType, name: str, original: Function, rule: Rule) -> Function:
    known = _module_wrappers.get((module, name))
    if known is None or known[0] is not original or known[1] is not rule:
        wrapper = rule(original)
        wrapper.__module__, wrapper.__qualname__ = module.__name__, name
        known = _module_wrappers[module, name] = (original, rule, wrapper)
    return known[2]


def _takes_no_instance(owner: Any, name: str) -> bool:
    if not isinstance(owner, type):
        return False
    stored = inspect.getattr_static(owner, name, None)
    bound_to_class = getattr(getattr(owner, name), "__self__", None) is owner
    return bound_to_class or isinstance(stored, staticmethod) or not hasattr(stored, "__get__")


def _shadow(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    own = getattr(owner, "__dict__", {})
    was_own, before = name in own, own[name] if name in own else getattr(owner, name)
    setattr(owner, name, value)
    if not was_own and name in own:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)
