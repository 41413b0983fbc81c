"""Who is calling, for the few tools of torch that offer other classes than its own no hook."""

from __future__ import annotations

import itertools
import sys
from types import FrameType
from typing import Iterator


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame`, and the calls that led to it."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_torchs_checkpointing(depth: int) -> bool:
    """Whether `get_state_dict` or one of its kin is among the nearest `depth` callers of our caller."""
    callers = itertools.islice(frames(sys._getframe(1).f_back), depth)
    return any(frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict" for frame in callers)
