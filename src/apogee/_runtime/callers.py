"""Who is calling, for the few tools of torch that offer other classes than its own no hook."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Iterator


def frames() -> Iterator[FrameType]:
    """The calls under way on this thread, from the innermost."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_torchs_checkpointing(frame: FrameType) -> bool:
    """Whether `frame` belongs to `get_state_dict`, `set_state_dict` and their kin."""
    return frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
