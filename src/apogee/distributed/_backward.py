"""One backward pass: when it ends, whether it has failed, and which CUDA streams it computes gradients on."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.autograd.function import BackwardCFunction

from apogee._runtime.callers import frames
from apogee._runtime.streams import stream_handle

_FUNCTIONS_FILE = BackwardCFunction.apply.__code__.co_filename
_this_thread = threading.local()


def _enclosing_nodes() -> list[Any]:
    """Inside a reentrant checkpoint's own backward: the nodes that the outermost backward runs after it."""
    stack = frames(sys._getframe(1))
    callers = [frame.f_locals.get("self") for frame in stack if frame.f_code.co_filename == _FUNCTIONS_FILE]
    running: list[Any] = [caller for caller in callers if isinstance(caller, BackwardCFunction)]
    return [node for node, _ in running[-1].next_functions if node is not None] if running else []


class Backward:
    """Made inside a backward. At the end of the outermost one, `on_end` gets the `owner` of each that was made in it.

    The running backward alone holds our callback, and drops it uncalled if it fails.
    """

    def __init__(self, owner: Any, on_end: Callable[[Sequence[Any]], None]) -> None:
        self._owner, self._on_end = weakref.ref(owner), on_end
        self._callback: Callable[[], Any] | None = None  # a weak reference; None after an inner backward
        self._streams: dict[tuple[int, int], torch.cuda.Stream] = {}
        self.goes_on()

    def goes_on(self) -> bool:
        """Call it inside a backward: whether that is still this one."""
        if self._callback is not None:
            return self._callback() is not None
        self._queue(functools.partial(self._reach_end, _enclosing_nodes()))
        return True

    def _queue(self, callback: Callable[[], None]) -> None:
        self._callback = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _reach_end(self, enclosing: Sequence[Any]) -> None:
        if enclosing:
            self._callback = None
            for node in enclosing:
                node.register_hook(functools.partial(_resume, weakref.ref(self)))
            return
        # A callback that a callback queues comes after all the first ones, and so knows of all that took part.
        vars(_this_thread).setdefault("ended", []).append(weakref.ref(self))
        self._queue(functools.partial(self._conclude))

    def _conclude(self) -> None:
        known, _this_thread.ended = [reference() for reference in _this_thread.ended], []
        owners = [each._owner() for each in known if each is not None and each.goes_on()]
        self._on_end([owner for owner in owners if owner is not None])

    def note_stream(self, device: torch.device) -> None:
        key = (device.index, stream_handle(device))
        if key not in self._streams:
            self._streams[key] = torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """The block may read and free the gradients of any stream so far. Autograd joins them only at its end."""
        others = [stream for (_, handle), stream in self._streams.items() if handle != stream_handle(stream.device)]
        for stream in others:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        yield
        for stream in others:
            stream.wait_stream(torch.cuda.current_stream(stream.device))


def _resume(reference: weakref.ref[Backward], *_: Any) -> None:
    backward = reference()
    if backward is not None:
        backward.goes_on()
