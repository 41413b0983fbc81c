"""The two ways in which torch's GradScaler hands still-scaled gradients to an optimizer."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import to_device

_DEEPEST_WRAPPING = 24  # frames


def _stepped_by_scaler(optimizer: torch.optim.Optimizer) -> Any:
    """The object that GradScaler.step was given, which may be a wrapper of `optimizer`. Nothing else tells us."""
    frame: Any = sys._getframe(1)
    for _ in range(_DEEPEST_WRAPPING):
        if frame is None:
            break
        if frame.f_code.co_name == "step" and frame.f_code.co_filename.endswith("grad_scaler.py"):
            return frame.f_locals.get("optimizer", optimizer)
        frame = frame.f_back
    return optimizer


class LossScaling:
    """What a scaler knows about this step's gradients.

    It passes itself to a `step` that has a `grad_scaler` parameter, and then leaves the overflow check to us.
    Otherwise it checks, and sets the attributes `grad_scale` and `found_inf` on the optimizer.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        outer = optimizer if hasattr(optimizer, "found_inf") else _stepped_by_scaler(optimizer)
        self._record: dict[str, Any] | None = None
        self.found_inf: Tensor | None = getattr(outer, "found_inf", None)
        self.scale: Tensor | None = None if self.found_inf is None else getattr(outer, "grad_scale", None)
        self.needs_check = False
        if scaler is not None and scaler.is_enabled():
            self._record = record = scaler._per_optimizer_states[id(outer)]
            found = list(record["found_inf_per_device"].values())
            if record["stage"].name == "UNSCALED" and found:
                self.found_inf = torch.stack([to_device(flag, found[0].device).reshape(()) for flag in found]).max()
            else:
                self.scale, self.needs_check = scaler._get_scale_async(), True

    def report(self, overflow: Tensor) -> None:
        """Leave our own check, which includes `found_inf`, where the scaler's `update` looks for it."""
        self.found_inf = overflow
        if self._record is not None:
            self._record["found_inf_per_device"] = {overflow.device: overflow}
