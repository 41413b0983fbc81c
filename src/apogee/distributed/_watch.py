"""Hooks that tell an owner about a backward, without keeping that owner alive."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from apogee.runtime.versions import TORCH


class Watch:
    """Calls `on_gradient(param)` after each accumulation, and `on_backward()` when a backward reaches an output."""

    def __init__(self, on_backward: Callable[[], Any], on_gradient: Callable[[Tensor], Any]) -> None:
        self._on_backward, self._on_gradient = weakref.WeakMethod(on_backward), weakref.WeakMethod(on_gradient)
        self._hooks: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # the handle, and what has to outlive it
        weakref.finalize(self, _remove, self._hooks).atexit = False

    def follow(self, params: Sequence[Tensor]) -> None:
        """Watch exactly `params`. A frozen one is hooked once it is seen to be trainable."""
        # A parameter that changes its dtype or device gets a new accumulator.
        current = {(id(param), param.dtype, param.device): param for param in params}
        for key in self._hooks.keys() - current.keys():
            self._hooks.pop(key)[0].remove()
        for key, param in current.items():
            if param.requires_grad and key not in self._hooks:
                self._hooks[key] = self._hook(param)

    def follow_outputs(self, outputs: Any) -> None:
        """Outputs announce the outermost backward, whereas a parameter may be inside that of a checkpoint."""
        for tensor in _tensors(outputs):
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(_output_reached, self._on_backward))

    def _hook(self, param: Tensor) -> tuple[Any, ...]:
        if TORCH >= (2, 1):
            return param.register_post_accumulate_grad_hook(functools.partial(_call, self._on_gradient)), param
        with torch.enable_grad():
            accumulator: Any = param.view_as(param).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        method = self._on_gradient
        return accumulator.register_hook(lambda *_: _call(method, param)), accumulator


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """The running backward owns `callback`, and drops it uncalled if it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _call(method: weakref.WeakMethod, *args: Any) -> None:
    bound = method()
    if bound is not None:
        bound(*args)


def _output_reached(method: weakref.WeakMethod, grad: Tensor) -> None:
    if torch.autograd._is_checkpoint_valid():  # false in torch.autograd.grad, which accumulates nothing
        _call(method)


def _remove(hooks: dict[Any, tuple[Any, ...]]) -> None:
    for handle, _ in hooks.values():
        handle.remove()


def _tensors(value: Any) -> Iterator[Tensor]:
    """Unlike `extract_tensors`, this exhausts no generator and walks through no array."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])
