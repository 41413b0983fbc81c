"""Group entries that live on the device, where a captured graph may hold their addresses."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apogee.optim._cohort import Group

_FORMS = {"lr": (torch.float32, ()), "step": (torch.int32, (1,))}


class DeviceScalars:
    """Remembers each group's tensors, so that a number assigned in their place can be written into them."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Group, dict[str, Tensor]]] = {}  # holding the group keeps its id its own

    def place(self, group: Group, key: str, adopt: bool = False) -> Tensor:
        """Make `group[key]` a tensor on the group's device. With `adopt`, a caller's own fitting tensor stays."""
        tensors = self._held.setdefault(id(group), (group, {}))[1]
        # Older schedulers keep the tensor that they found as their base rate, so that one must never change.
        if key in tensors and tensors[key] is group.get("initial_lr"):
            del tensors[key]
        value, held, device = group.get(key, 0), tensors.get(key), group["params"][0].device
        dtype, shape = _FORMS[key]
        fits = isinstance(value, Tensor) and value.device == device and value.dtype is dtype and value.numel() == 1
        if fits and (adopt or value is held):
            return value
        if held is None or held.device != device:
            held = tensors[key] = torch.empty(shape, dtype=dtype, device=device)
        if isinstance(value, Tensor) and value.device.type != "cpu":
            held.copy_(value.detach().reshape(held.shape))
        else:
            held.fill_(float(value) if dtype.is_floating_point else int(value))
        group[key] = held
        return held

    def keep_only(self, groups: Sequence[Group]) -> None:
        self._held = {id(group): self._held[id(group)] for group in groups if id(group) in self._held}
