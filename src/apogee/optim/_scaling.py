"""The two ways in which torch's GradScaler hands still-scaled gradients to an optimizer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee.ops.dispatch import to_device
from apogee.runtime.rules import Scalar


class LossScaling:
    """What a scaler knows about this step's gradients.

    It passes itself to a `step` that has a `grad_scaler` parameter, and then leaves the overflow check to us.
    Otherwise it checks, and sets the attributes `grad_scale` and `found_inf` on the optimizer.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        self._record: dict[str, Any] | None = None
        self.found_inf: Tensor | None = getattr(optimizer, "found_inf", None)
        scale = None if self.found_inf is None else getattr(optimizer, "grad_scale", None)
        self.needs_check = False
        if scaler is not None and scaler.is_enabled():
            self._record = record = scaler._per_optimizer_states[id(optimizer)]
            found = list(record["found_inf_per_device"].values())
            if record["stage"].name == "UNSCALED" and found:
                self.found_inf = torch.stack([to_device(flag, found[0].device).reshape(()) for flag in found]).max()
            else:
                scale, self.needs_check = scaler._get_scale_async(), True
        self.inv_scale: Scalar | None = None if scale is None else scale.reciprocal().reshape(())

    def report(self, overflow: Tensor) -> None:
        """Merge our own check into `found_inf`, and leave that where the scaler's `update` looks for it."""
        overflow = overflow.float()
        if self.found_inf is not None:
            overflow = torch.maximum(overflow, to_device(self.found_inf, overflow.device).reshape(()))
        self.found_inf = overflow
        if self._record is not None:
            self._record["found_inf_per_device"] = {overflow.device: overflow}
