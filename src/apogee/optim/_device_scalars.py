"""Group entries that live on the device, where a captured graph may hold their addresses."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.optim._cohort import Group

_FORMS = {"lr": (torch.float32, ()), "step": (torch.int32, (1,))}


class DeviceScalars:
    """Remembers each group's tensors, so that a number assigned in their place can be written into them."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, str], Tensor] = {}

    def place(self, index: int, group: Group, key: str, adopt: bool = False) -> Tensor:
        """Make `group[key]` a tensor on the group's device. With `adopt`, a caller's own fitting tensor stays."""
        value, held, device = group.get(key, 0), self._held.get((index, key)), group["params"][0].device
        dtype, shape = _FORMS[key]
        fits = isinstance(value, Tensor) and value.device == device and value.dtype is dtype and value.numel() == 1
        if fits and (adopt or value is held):
            self._held[index, key] = value
            return value
        # Older schedulers keep the tensor that they found as their base rate, so that one must not change.
        if held is None or held.device != device or held is group.get("initial_lr"):
            held = self._held[index, key] = torch.empty(shape, dtype=dtype, device=device)
        if isinstance(value, Tensor) and value.device.type != "cpu":
            held.copy_(value.detach().reshape(held.shape))
        else:
            held.fill_(float(value) if dtype.is_floating_point else int(value))
        group[key] = held
        return held
