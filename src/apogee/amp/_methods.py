"""Replacing methods on one instance, in a way that copies, pickles and frees like the instance itself."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

from apogee._runtime.versions import TORCH

_REPLACED = "_amp_replaced"  # on the owner: {name: the instance attribute that was there before, or None}


class InstanceMethod:
    """Like a bound method, but with no reference cycle: that would hold a dropped model's memory until a full gc."""

    def __init__(self, function: Callable[..., Any], owner: Any, name: str) -> None:
        self.__func__, self._owner, self.__name__ = function, weakref.ref(owner), name

    @property
    def __self__(self) -> Any:
        owner = self._owner()
        if owner is None:
            raise ReferenceError(f"amp's {self.__name__} was called after its object was freed. Keep the object.")
        return owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return InstanceMethod, (self.__func__, self.__self__, self.__name__)

    def __getattr__(self, name: str) -> Any:
        """`inspect.signature` follows `__wrapped__`, and schedulers look for the marks that they left on `step`."""
        if name == "__code__" and TORCH == (2, 0):  # its torch.compile refuses a `forward` that has none
            return self.__func__.__code__
        if name in ("__wrapped__", "_wrapped_by_lr_sched", "_with_counter") and hasattr(
            type(self.__self__), self.__name__
        ):
            inner = original(self.__self__, self.__name__)
            return inner if name == "__wrapped__" else getattr(inner, name)
        raise AttributeError(name)


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Have `owner.name(...)` call `function(owner, ...)`."""
    replaced = vars(owner).get(_REPLACED, {})
    vars(owner)[_REPLACED] = {name: vars(owner).get(name), **replaced}
    vars(owner)[name] = InstanceMethod(function, owner, name)


def original(owner: Any, name: str) -> Callable[..., Any]:
    """What `owner.name` was before `replace`."""
    previous = getattr(owner, _REPLACED)[name]
    # Not a bound method: torch.compile would look that up by name again, and find the replacement.
    return functools.partial(getattr(type(owner), name), owner) if previous is None else previous


def own_attribute(owner: Any, name: str) -> Any:
    """What the instance itself had under this name before any `replace`, or None."""
    return vars(owner).get(_REPLACED, {}).get(name, vars(owner).get(name))


def restore(owner: Any) -> None:
    for name, previous in vars(owner).pop(_REPLACED, {}).items():
        del vars(owner)[name]
        if previous is not None:
            vars(owner)[name] = previous
