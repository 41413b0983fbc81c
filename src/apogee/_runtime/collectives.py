"""What layers and gradient reducers know of each other's collectives."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

_announcements = 0


def announce() -> None:
    """Call this in a forward whose backward, or whose recomputation, has collectives. Reducers then keep clear."""
    global _announcements
    _announcements += 1


def announcements() -> int:
    return _announcements


def live_groups() -> dict[Any, list[int]]:
    """The process groups that this rank is in, each with its global ranks."""
    known = dist.distributed_c10d._pg_group_ranks
    return {group: sorted(ranks) for group, ranks in known.items() if dist.get_rank() in ranks}
