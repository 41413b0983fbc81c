"""Who is calling, for the few tools of torch that offer other classes than its own no hook."""

from __future__ import annotations

import itertools
import sys
from types import FrameType
from typing import Iterator


def frames() -> Iterator[FrameType]:
    """The calls under way on this thread, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_torchs_checkpointing(depth: int) -> bool:
    """Whether `get_state_dict` or one of its kin is among the nearest `depth` callers of our caller."""
    modules = (frame.f_globals.get("__name__") for frame in itertools.islice(frames(), depth + 2))
    return "torch.distributed.checkpoint.state_dict" in modules
