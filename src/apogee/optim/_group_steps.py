"""`group["step"]` of Apex's classes: it counts the steps of the whole group, and a write to it sets all its counts."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._runtime.streams import outside_capture
from apogee.optim._counts import gather
from apogee.optim._groups import Group


class _Left(NamedTuple):
    value: Any
    version: int | None

    def differs_from(self, value: Any) -> bool:
        if isinstance(value, Tensor) or isinstance(self.value, Tensor):
            return value is not self.value or _version(value) != self.version
        return value != self.value


def _version(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


class GroupSteps:
    def __init__(self) -> None:
        self._left: dict[int, tuple[Group, _Left]] = {}  # holding a group keeps its id its own
        self._gone: list[tuple[weakref.ref[Tensor], _Left]] = []  # by their first parameters, which may be freed
        self._tensors: dict[int, tuple[Group, Tensor]] = {}

    def knows(self, group: Group) -> bool:
        return id(group) in self._left

    def groups(self) -> list[Group]:
        return [group for group, _ in self._left.values()]

    def accept(self, group: Group) -> None:
        value = group.get("step", 0)
        self._left[id(group)] = (group, _Left(value, _version(value)))

    def was_written(self, group: Group) -> bool:
        """Since `accept`."""
        return self.knows(group) and self._left[id(group)][1].differs_from(group.get("step", 0))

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
        self._gone += [
            (weakref.ref(group["params"][0]), left)
            for key, (group, left) in self._left.items()
            if key not in ids and group["params"]
        ]
        self._left = {key: pair for key, pair in self._left.items() if key in ids}
        self._tensors = {key: pair for key, pair in self._tensors.items() if key in ids}
        if self._gone:
            self._recognize(groups)

    def _recognize(self, groups: Sequence[Group]) -> None:
        """A group that comes back, or a copy of one, brings our own count and not a client's start."""
        owners = {id(param): group for group in groups for param in group["params"]}
        for first, left in self._gone:
            group = owners.get(id(first()))
            if group is not None and not self.knows(group) and not left.differs_from(group.get("step", 0)):
                self.accept(group)
        self._gone = [(first, left) for first, left in self._gone if first() is not None and id(first()) not in owners]
