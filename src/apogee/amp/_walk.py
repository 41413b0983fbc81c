"""Casting the tensors inside a model's inputs and outputs, while the caller's own containers stay as they are."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, MutableMapping

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from apogee._runtime.versions import is_compiling


def to_type(dtype: torch.dtype, t: Any) -> Any:
    """A floating tensor in `dtype`, any other tensor as it is, and anything else through its own `to`."""
    return t.to(dtype) if not isinstance(t, Tensor) or t.is_floating_point() else t


def applier(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to the tensors, and to batch objects that have a `to` method, inside any containers."""
    walk = _Walk(fn, copies_all=False)
    result, changed = walk.visit(value)
    # A reference back into a container that changed would lead to the caller's own.
    return _Walk(fn, copies_all=True).visit(value)[0] if walk.met_cycle and changed else result


def _casts_itself(value: Any) -> bool:
    # A module's `to` works in place, a class's needs an instance, and a PackedSequence's would cast integers too.
    return not isinstance(value, (nn.Module, type, PackedSequence)) and callable(getattr(value, "to", None))


def _own_copy(container: Any) -> Any:
    """A shallow copy of a custom mapping would share the store behind it."""
    twin = copy.copy(container)
    if not isinstance(container, (dict, list)):
        slots = [name for kind in type(twin).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
        for name in (*getattr(twin, "__dict__", ()), *filter(lambda name: hasattr(twin, name), slots)):
            store = object.__getattribute__(twin, name)
            if isinstance(store, (MutableMapping, list)):
                object.__setattr__(twin, name, _own_copy(store))
    return twin


class _Walk:
    """Each visit gives a result, and whether that differs from the value: torch.compile cannot ask `is` of tuples."""

    def __init__(self, fn: Callable[[Any], Any], copies_all: bool) -> None:
        self._fn, self._copies_all, self.met_cycle = fn, copies_all, False
        self._seen: dict[int, tuple[Any, Any, bool]] | None = None if is_compiling() else {}  # with each key's object
        self._open: set[int] = set()

    def visit(self, value: Any) -> tuple[Any, bool]:
        if self._seen is None:
            return self._convert(value, None)
        key = id(value)
        if key not in self._seen:
            is_copied = self._copies_all and isinstance(value, (list, MutableMapping)) and not _casts_itself(value)
            twin = _own_copy(value) if is_copied else None
            self._seen[key] = (value, twin if is_copied else value, is_copied)
            self._open.add(key)
            self._seen[key] = (value, *self._convert(value, twin))
            self._open.remove(key)
        self.met_cycle |= key in self._open
        return self._seen[key][1:]

    def _convert(self, value: Any, twin: Any) -> tuple[Any, bool]:
        if isinstance(value, Tensor):
            result = self._fn(value)
            return result, result is not value
        if type(value) not in (tuple, list, dict) and _casts_itself(value):
            return self._fn(_own_copy(value) if isinstance(value, MutableMapping) else value), True
        if not isinstance(value, (list, tuple, Mapping)):
            return value, False
        items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
        visits = {key: self.visit(item) for key, item in items}
        if twin is None and not any(changed for _, changed in visits.values()):
            return value, False
        if isinstance(value, tuple) or (type(value) is list and twin is None):
            results = [result for result, _ in visits.values()]
            return type(value)(*results) if hasattr(value, "_fields") else type(value)(results), True
        if not isinstance(value, (list, MutableMapping)) or (type(value) is dict and twin is None):
            return type(value)({key: result for key, (result, _) in visits.items()}), True  # type: ignore[call-arg]
        twin = _own_copy(value) if twin is None else twin
        for key, (result, changed) in visits.items():
            if changed:
                twin[key] = result
        return twin, True
