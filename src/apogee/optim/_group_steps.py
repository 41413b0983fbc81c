"""`group["step"]` of Apex's classes: it counts the steps of the whole group, and a write to it sets all its counts."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._runtime.streams import outside_capture
from apogee.optim._counts import gather
from apogee.optim._groups import Group


class _Left(NamedTuple):
    group: Group  # holding it keeps its id its own
    value: Any
    version: int | None


def _version(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


class GroupSteps:
    def __init__(self) -> None:
        self._left: dict[int, _Left] = {}
        self._tensors: dict[int, tuple[Group, Tensor]] = {}

    def knows(self, group: Group) -> bool:
        return id(group) in self._left

    def groups(self) -> list[Group]:
        return [left.group for left in self._left.values()]

    def accept(self, group: Group) -> None:
        value = group.get("step", 0)
        self._left[id(group)] = _Left(group, value, _version(value))

    def was_written(self, group: Group) -> bool:
        """Since `accept`."""
        value, left = group.get("step", 0), self._left.get(id(group))
        if left is None:
            return False
        if isinstance(value, Tensor) or isinstance(left.value, Tensor):
            return value is not left.value or _version(value) != left.version
        return value != left.value

    def place(self, group: Group, device: torch.device) -> Tensor:
        """Make the count a tensor of this group's own, at the address that a graph may hold."""
        value, held = group.get("step", 0), self._tensors.get(id(group), (group, None))[1]
        if held is None or held is not value or held.device != device:
            with outside_capture(device), torch.inference_mode(False):
                if held is None or held.device != device:
                    held = torch.empty(1, dtype=torch.int32, device=device)
                self._tensors[id(group)] = (group, held)
                group["step"] = held.copy_(gather([value], device, torch.int32))
        return held

    def keep_only(self, groups: Sequence[Group]) -> None:
        ids = set(map(id, groups))
        self._left = {key: left for key, left in self._left.items() if key in ids}
        self._tensors = {key: pair for key, pair in self._tensors.items() if key in ids}
