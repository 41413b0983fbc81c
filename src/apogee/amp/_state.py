"""The one amp state of a process. Clients read and write its attributes."""

from __future__ import annotations

from typing import Any

import torch


class AmpState:
    # Absent until `initialize` or `init` sets them: clients test for them with hasattr.
    opt_properties: Any
    loss_scalers: list[Any]
    min_loss_scale: float | None
    max_loss_scale: float
    handle: Any

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1


_amp_state = AmpState()


def maybe_print(msg: str, rank0: bool = False) -> None:
    distributed = torch.distributed
    silent_rank = rank0 and distributed.is_available() and distributed.is_initialized() and distributed.get_rank() != 0
    if _amp_state.verbosity > 0 and not silent_rank:
        print(msg)


def warn_or_err(msg: str) -> None:
    if not _amp_state.hard_override:
        raise RuntimeError(msg)
    print("Warning:  " + msg)
