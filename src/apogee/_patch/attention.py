"""Attention modules whose forward calls a global function for the rotary embedding of queries and keys.

Such a module gets a new function with the same code, which finds ours under that name.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, Callable, NamedTuple

from torch import Tensor, nn

from apogee._ops import rotary
from apogee._patch import binding, probing
from apogee._runtime.versions import autocast_dtype
from apogee.nn import functional

KIND = "rotary"


class Settings(NamedTuple):
    name: str  # of the global function
    takes_narrow_tables: bool  # and then turns only the leading features


def _rotations(module: nn.Module) -> dict[str, Any]:
    function = inspect.unwrap(type(module).forward)
    names = [
        name
        for name in getattr(getattr(function, "__code__", None), "co_names", ())
        if "rotary" in name or "rope" in name
    ]
    return {name: function.__globals__[name] for name in names if callable(function.__globals__.get(name))}


def is_candidate(module: nn.Module) -> bool:
    return bool(module._modules) and bool(_rotations(module))


def _agrees(theirs: Callable[..., Any], batch: int, width: int, scale: float) -> bool:
    def ours(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return rotary.op.by_formula(query, key, cos[:, None], sin[:, None], None, 1, (0, 1, 2), False)

    inputs = [probing.random(2, heads, 3, 16, scale=scale) for heads in (4, 2)]
    inputs += [probing.random(batch, 3, width).detach() for _ in range(2)]
    return probing.agree(probing.outcome(ours, inputs), probing.outcome(theirs, inputs))


def examine(module: nn.Module) -> Any:
    name, theirs = next(iter(_rotations(module).items()))
    if not all(_agrees(theirs, 1 + index % 2, 16, scale) for index, scale in enumerate(probing.SCALES)):
        return probing.DIFFERS
    _rewired(type(module).forward, Settings(name, False))
    try:
        return forward, Settings(name, _agrees(theirs, 2, 8, 1.0))
    except RuntimeError:  # the shapes do not broadcast
        return forward, Settings(name, False)


class _Globals(dict):
    """A module's globals, as they are at each lookup, but for what this holds itself."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(__builtins__=real.get("__builtins__", __builtins__))
        self["__package__"] = real.get("__package__")  # a relative import looks it up directly
        self.real = real

    def __missing__(self, name: str) -> Any:
        return self.real[name]


def _rotate(real: dict[str, Any], examined: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    theirs = real[settings.name]
    if theirs is examined and not kwargs and len(args) == 4 and all(map(binding.is_ordinary, args)):
        query, key, cos, sin = args
        fits = query.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape and cos.dtype is sin.dtype
        fits = fits and (query.shape[0], *query.shape[2:], query.dtype) == (key.shape[0], *key.shape[2:], key.dtype)
        fits = fits and (cos.shape[2] == query.shape[3] or settings.takes_narrow_tables)
        # Float32 tables would widen the results, which the attention then narrows again under autocast.
        if fits and (cos.dtype is query.dtype or autocast_dtype(query.device.type) is query.dtype):
            return functional.rotary((query, key), cos, sin)
    return theirs(*args, **kwargs)


def _cell(value: Any) -> Any:
    return (lambda: value).__closure__[0]  # type: ignore[index]


@functools.lru_cache(maxsize=256)
def _rewired(function: Any, settings: Settings) -> Callable[..., Any]:
    """A copy of the function, through any decorators, that calls our rotation."""
    inner, scope, closure = getattr(function, "__wrapped__", None), function.__globals__, function.__closure__
    if inner is None:
        scope = _Globals(scope)
        scope[settings.name] = functools.partial(_rotate, scope.real, scope.real[settings.name], settings)
    else:
        closure = tuple(
            _cell(_rewired(inner, settings)) if cell.cell_contents is inner else cell for cell in closure or ()
        )
        if all(new is old for new, old in zip(closure, function.__closure__ or ())):
            raise TypeError("a decorator of its forward hides the function that it wraps")
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def forward(module: nn.Module, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    own = type(module).forward
    return (own if binding.is_watched() else _rewired(own, settings))(module, *args, **kwargs)
