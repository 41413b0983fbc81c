"""Hooks that tell an owner about a backward, without keeping that owner alive."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from apogee._runtime.versions import TORCH

_TENSORS_TAKE_HOOKS = TORCH >= (2, 1)


class Watch:
    """Calls `on_gradient(param)` after each accumulation."""

    def __init__(self, on_gradient: Callable[[Tensor], Any]) -> None:
        self._on_gradient = weakly(on_gradient)
        self._hooks: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        weakref.finalize(self, _remove, self._hooks).atexit = False

    def follow(self, params: Sequence[Tensor]) -> None:
        """Watch exactly `params`. A frozen one is hooked once it is seen to be trainable."""
        current = {(id(param), *_accumulator_kind(param)): param for param in params}
        for key in self._hooks.keys() - current.keys():
            self._hooks.pop(key)[0].remove()
        for key, param in current.items():
            if param.requires_grad and key not in self._hooks:
                self._hooks[key] = _after_accumulation(param, self._on_gradient)


def follow_outputs(outputs: Any, on_backward: Callable[[], Any]) -> None:
    """Call `on_backward` when a backward reaches an output, even if it then reaches no parameter."""
    for tensor in _tensors(outputs):
        if tensor.grad_fn is not None:
            tensor.register_hook(functools.partial(_output_reached, weakly(on_backward)))


def _after_accumulation(param: Tensor, hook: Callable[[Tensor], None]) -> tuple[Any, Any]:
    """Call `hook(param)` whenever autograd has written its gradient. Returns the handle, and what has to outlive it."""
    if _TENSORS_TAKE_HOOKS:
        return param.register_post_accumulate_grad_hook(hook), param
    with torch.enable_grad():
        accumulator: Any = param.view_as(param).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    return accumulator.register_hook(lambda *_: hook(param)), accumulator


def _accumulator_kind(param: Tensor) -> tuple[Any, ...]:
    """A parameter that changes its dtype or device gets a new accumulator, without the old one's hooks."""
    return () if _TENSORS_TAKE_HOOKS else (param.dtype, param.device)


def fingerprint(module: nn.Module, found: list[Any], visited: set[int]) -> list[Any]:
    """Changes whenever a watch must follow the module anew, and is quicker than `module.parameters()`."""
    visited.add(id(module))
    for param in module._parameters.values():
        if param is not None:
            found += (id(param), param.requires_grad, _accumulator_kind(param))
    for child in module._modules.values():
        if child is not None and id(child) not in visited:
            fingerprint(child, found, visited)
    return found


def weakly(method: Any) -> Callable[..., None]:
    """Calls `method` while its object lives. `weakref.WeakMethod` costs more, for each parameter in each step."""
    owner, function = weakref.ref(method.__self__), method.__func__

    def call(*args: Any) -> None:
        alive = owner()
        if alive is not None:
            function(alive, *args)

    return call


def _output_reached(on_backward: Callable[[], None], grad: Tensor) -> None:
    if torch.autograd._is_checkpoint_valid():  # false in torch.autograd.grad, which accumulates nothing
        on_backward()


def _remove(hooks: dict[Any, tuple[Any, Any]]) -> None:
    while hooks:
        hooks.popitem()[1][0].remove()


def _tensors(value: Any) -> Iterator[Tensor]:
    """This exhausts no generator and walks through no array."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])
