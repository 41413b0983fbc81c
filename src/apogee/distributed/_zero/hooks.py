"""Hearing of each gradient that autograd produces, and of the end of the backward pass."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable

import torch
from torch import Tensor

from apogee.distributed._zero.layout import Slot
from apogee.runtime.versions import TORCH, stream_handle

# By the parameter's id. Were an older optimizer to keep listening, it would take the gradients of its successor.
_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()


def _after_accumulation(param: Tensor, hook: Callable[..., None]) -> tuple[Any, Any]:
    """Register `hook`, even on a parameter that is frozen for now. Returns its handle, and what must stay alive."""
    trainable = param.requires_grad
    param.requires_grad_(True)
    if TORCH >= (2, 1):
        registration = param.register_post_accumulate_grad_hook(hook), None
    else:
        with torch.enable_grad():
            node: Any = param.expand_as(param).grad_fn
        accumulator = node.next_functions[0][0]
        registration = accumulator.register_hook(hook), accumulator
    param.requires_grad_(trainable)
    return registration


def _remove(registrations: list[tuple[Any, Any]]) -> None:
    for handle, _ in registrations:
        handle.remove()


class Listener:
    """Calls its subclass from one thread and on one CUDA stream at a time. The hooks do not keep it alive."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._registrations: list[tuple[Any, Any]] = []
        self._stream: Any = None  # that of this pass's first gradient
        self.in_backward = self.replaced = False
        weakref.finalize(self, _remove, self._registrations).atexit = False

    def on_gradient(self, slot: Slot) -> None:
        raise NotImplementedError

    def on_backward_end(self) -> None:
        raise NotImplementedError

    def listen(self, slot: Slot) -> None:
        previous = _listeners.get(id(slot.param))
        if previous is not None:
            previous.replaced = True
            _remove(previous._registrations)
        _listeners[id(slot.param)] = self
        listener, weak_slot = weakref.ref(self), weakref.ref(slot)

        def hook(*_: Any) -> None:
            alive, its_slot = listener(), weak_slot()
            if alive is not None and its_slot is not None and its_slot.param.grad is not None:
                alive._hear(its_slot)

        self._registrations.append(_after_accumulation(slot.param, hook))

    def _hear(self, slot: Slot) -> None:
        with self._lock:
            if not self.in_backward:
                self.in_backward = True
                self._stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
                torch.autograd.Variable._execution_engine.queue_callback(self._end)
            self._in_turn(lambda: self.on_gradient(slot))

    def _end(self) -> None:
        with self._lock:
            self.in_backward = False
            self._in_turn(self.on_backward_end)

    def _in_turn(self, action: Callable[[], None]) -> None:
        """Gradients share buckets, so those of a model that uses several streams must not be handled side by side."""
        with torch.no_grad():
            if self._stream is None or self._stream.cuda_stream == stream_handle(self._device):
                return action()
            current = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(current)
            with torch.cuda.stream(self._stream):
                action()
            current.wait_stream(self._stream)
