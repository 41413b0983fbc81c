"""Whether casts apply now, and to which tensors."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

import torch

from apogee._runtime.versions import eager_only, is_compiling


class Switch:
    on = False
    device_types: tuple[str, ...] = ()
    half = torch.float16
    allow_banned = False
    verbose = False


class Thread(threading.local):
    def __init__(self) -> None:
        self.suspended = False  # torch.compile would take a class attribute for every thread's value


switch = Switch()
thread = Thread()


def is_active() -> bool:
    """Whether casts are installed. `disable_casts` does not change the answer."""
    return switch.on


@eager_only
def _break_graph() -> None:
    """A compiled graph cannot hold a region with other rules, so such a region must stay out of it."""


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Suspend all casts, and the errors that come with them, in this thread."""
    if switch.on and is_compiling():
        _break_graph()
    before = thread.suspended
    thread.suspended = True
    try:
        yield
    finally:
        thread.suspended = before
