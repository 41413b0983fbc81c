"""Regions without casts."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from apogee._runtime.casts import switch, thread
from apogee._runtime.versions import eager_only, is_compiling


def is_active() -> bool:
    """Whether casts are installed. `disable_casts` does not change the answer."""
    return switch.on


@eager_only
def _break_graph() -> None:
    """A compiled graph cannot hold a region with other rules, so such a region must stay out of it."""


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Suspend all casts, and the errors that come with them, in this thread.

    Blocks nest, and torch's activation checkpoints remember them.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> with amp.disable_casts():
        ...     model(torch.ones(1, 2)).dtype
        torch.float32
    """
    if switch.on and is_compiling():
        _break_graph()
    before, thread.suspended = thread.suspended, True
    try:
        yield
    finally:
        thread.suspended = before


def call_with(suspended: bool, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    before, thread.suspended = thread.suspended, suspended
    try:
        return function(*args, **kwargs)
    finally:
        thread.suspended = before


def remembering_suspension(position: int, start: Callable[..., Any]) -> Callable[..., Any]:
    """For torch's checkpoints, which get a function at `position`: recompute it with the casts of its first run."""

    @functools.wraps(start)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        function, suspended = args[position], thread.suspended

        def as_at_first(*inputs: Any, **keywords: Any) -> Any:
            return call_with(suspended, function, inputs, keywords)

        return start(*args[:position], as_at_first, *args[position + 1 :], **kwargs)

    return wrapper
