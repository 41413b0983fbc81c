"""Learning rates on the device, where a captured graph may hold their addresses."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._runtime.streams import outside_capture
from apogee.optim._groups import Group


class _Rate:
    def __init__(self, group: Group, memory: Tensor) -> None:
        self.group, self.memory = group, memory  # holding the group keeps its id its own
        self.shown: Tensor | None = None  # the object in the group that shares this memory


class DeviceRates:
    """Gives each group's rate one address for good.

    A number in the group goes there, and a tensor that shares that memory takes its place. A tensor that the user put
    into the group stays, and is read at each step. One that the user took out keeps the value that it had.
    """

    def __init__(self) -> None:
        self._rates: dict[int, _Rate] = {}

    def place(self, group: Group) -> Any:
        """The rate to step with."""
        value: Any = group["lr"]
        rate = self._rates.get(id(group))
        if not group["params"]:
            return value
        device = group["params"][0].device
        if (
            rate is not None
            and value is rate.shown
            and rate.memory.device == device
            and value is not group.get("initial_lr")
        ):
            return value
        is_users = isinstance(value, Tensor) and (rate is None or value is not rate.shown)
        if is_users and rate is None and value.device == device:
            return value
        with outside_capture(device), torch.inference_mode(False), torch.no_grad():
            if rate is not None and rate.shown is not None:
                rate.shown.data, rate.shown = rate.memory.clone(), None
            if rate is None or rate.memory.device != device:
                rate = self._rates[id(group)] = _Rate(group, torch.empty((), dtype=torch.float32, device=device))
            if isinstance(value, Tensor) and value.device.type != "cpu":
                rate.memory.copy_(value.reshape(()))
            else:
                rate.memory.fill_(float(value))
            if not is_users:
                group["lr"] = rate.shown = rate.memory.detach()
        return value if is_users and value.device == device else rate.memory

    def keep_only(self, groups: Sequence[Group]) -> None:
        self._rates = {id(group): self._rates[id(group)] for group in groups if id(group) in self._rates}


def load_rates(groups: Sequence[Group], loaded: Sequence[Group]) -> None:
    """Put the rates of `loaded` into the form that `groups` have: a tensor gets the value in place, where it can."""
    wanted: dict[int, set[float]] = {}
    pairs = [(group, new) for group, new in zip(groups, loaded) if "lr" in new]
    for group, new in pairs:
        new["lr"] = float(new["lr"])
        wanted.setdefault(id(group.get("lr")), set()).add(new["lr"])
    bases = {id(group.get("initial_lr")) for group in groups}  # older schedulers keep the very tensor that they found
    for group, new in pairs:
        held = group.get("lr")
        if isinstance(held, Tensor):
            is_free = len(wanted[id(held)]) == 1 and id(held) not in bases
            held = held if is_free else held.detach().clone()
            held.detach().fill_(new["lr"])
            new["lr"] = held
