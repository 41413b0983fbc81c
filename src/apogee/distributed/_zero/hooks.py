"""Hearing of each gradient that autograd produces, and of the end of the backward pass."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from apogee._runtime.streams import stream_handle
from apogee.distributed._watch import Watch, at_end_of_backward
from apogee.distributed._zero.layout import Slot

# By the parameter's id. Were an older optimizer to keep listening, it would take the gradients of its successor.
_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()


def takes_gradients_of(params: Iterable[Tensor]) -> bool:
    """Whether a DistributedFusedAdam listens to any of `params`."""
    return bool(_listeners) and any(id(param) in _listeners for param in params)


class Listener:
    """Calls its subclass from one thread and on one CUDA stream at a time. The hooks do not keep it alive."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._watch = Watch(self._begin, self._hear)
        self._slots: dict[int, Slot] = {}
        self._stream: Any = None  # that of this pass's first gradient
        self.in_backward = self.replaced = False

    def on_gradient(self, slot: Slot) -> None:
        raise NotImplementedError

    def on_backward_end(self) -> None:
        raise NotImplementedError

    def listen(self, slots: dict[int, Slot]) -> None:
        """Follow all these slots, by their parameters' ids. Frozen ones too, as they may thaw at any time."""
        for key in slots:
            previous = _listeners.get(key, self)
            if previous is not self:
                previous.replaced = True
                previous._watch.follow([])
            _listeners[key] = self
        self._slots = slots
        frozen = [slot.param.requires_grad_(True) for slot in slots.values() if not slot.param.requires_grad]
        self._watch.follow([slot.param for slot in slots.values()])
        for param in frozen:
            param.requires_grad_(False)

    def _begin(self) -> None:
        if not self.in_backward:
            self.in_backward = True
            self._stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            at_end_of_backward(self._end)

    def _hear(self, param: Tensor) -> None:
        with self._lock:
            self._begin()
            self._in_turn(lambda: self.on_gradient(self._slots[id(param)]))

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
