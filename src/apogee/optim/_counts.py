"""Each parameter's count of steps. It stands in the state as a view of one vector, which is advanced as a whole."""

from __future__ import annotations

import array
import ctypes
from typing import Any, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.table import index_tensor
from apogee._multi_tensor.tracing import PerRow
from apogee._runtime.streams import outside_capture
from apogee._runtime.tensors import to_device
from apogee.optim._groups import COUNT_KEY, Group, State, identical

HOST = torch.device("cpu")


def gather(values: Sequence[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Numbers and tensors of one element as a vector on `device`. It waits only to bring a GPU's to the host."""
    remote = {row: x for row, x in enumerate(values) if isinstance(x, Tensor) and x.device.type != "cpu"}
    numbers = [0.0 if row in remote else float(value) for row, value in enumerate(values)]
    vector = to_device(torch.tensor(numbers, dtype=torch.float64, device=HOST).to(dtype), device)
    if remote:
        parts = [to_device(value.detach().reshape(()), device).to(dtype) for value in remote.values()]
        vector.index_copy_(0, index_tensor(list(remote), device), torch.stack(parts))
    return vector


class Counts:
    """Those of one group: a vector on the host, or one on each of its devices, with an entry for each position."""

    def __init__(self, group: Group, on_device: bool) -> None:
        self.group, self.params, self.on_device = group, list(group["params"]), on_device
        self._vectors: dict[torch.device, Tensor] = {}
        self._views: dict[torch.device, Sequence[Tensor]] = {}
        self._versions: list[int] = []
        self._next = array.array("f")  # on the host: what the step under way will leave

    def _home(self, position: int) -> torch.device:
        return self.params[position].device if self.on_device else HOST

    def holds(self, position: int, count: Any) -> bool:
        views = self._views.get(self._home(position))
        return views is not None and count is views[position]

    def adopt(self, values: Mapping[int, Any]) -> dict[int, Tensor]:
        """Set the counts at these positions, in place. Returns the views, for the states."""
        by_device: dict[torch.device, list[int]] = {}
        for position in values:
            by_device.setdefault(self._home(position), []).append(position)
        for device, positions in by_device.items():
            with outside_capture(device), torch.inference_mode(False):
                if device not in self._views:
                    self._vectors[device] = torch.zeros(len(self.params), dtype=torch.float32, device=device)
                    self._views[device] = self._vectors[device].unbind()
                counts = gather([values[position] for position in positions], device, torch.float32)
                self._vectors[device].index_copy_(0, index_tensor(positions, device), counts)
        self._versions = self._read_versions()
        return {p: self._views[device][p] for device, positions in by_device.items() for p in positions}

    def set_all(self, value: Any) -> None:
        for device, vector in self._vectors.items():
            with outside_capture(device):
                vector.copy_(gather([value], device, torch.float32).expand_as(vector))
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [vector._version for vector in self._vectors.values()]

    def was_edited(self) -> bool:
        """By anyone else. Our steps leave the versions alone."""
        return self._read_versions() != self._versions

    def begin_step(self) -> None:
        if HOST in self._vectors and not self.on_device:
            self._next = array.array("f", ctypes.string_at(self._vectors[HOST].data_ptr(), 4 * len(self.params)))

    def take(self, positions: Sequence[int], are_all: bool, device: torch.device) -> Any:
        """The counts at `positions`, as an update takes them. It advances those on a device itself."""
        if self.on_device:
            return PerRow(self._vectors[device], None if are_all else index_tensor(positions, device))
        chosen = self._next[:] if are_all else array.array("f", map(self._next.__getitem__, positions))
        are_equal = chosen.tobytes() == chosen[:1].tobytes() * len(chosen)
        if are_all and are_equal:
            self._next = array.array("f", [chosen[0] + 1]) * len(chosen)
        else:
            for position in positions:
                self._next[position] += 1
        return chosen[0] if are_equal else PerRow(to_device(torch.frombuffer(chosen, dtype=torch.float32), device))

    def end_step(self) -> None:
        if HOST in self._vectors and not self.on_device:
            ctypes.memmove(self._vectors[HOST].data_ptr(), self._next.tobytes(), 4 * len(self.params))


class CountBook:
    """The counts of all groups."""

    def __init__(self) -> None:
        self.of: dict[int, Counts] = {}  # by the id of the group, which they hold
        self.replaced: set[int] = set()  # the groups into whose states someone has put other counts

    def keep_only(self, groups: Iterable[Group]) -> None:
        self.of = {id(group): self.of[id(group)] for group in groups if id(group) in self.of}

    def enter(self, group: Group, states: dict[Any, State], on_device: bool, starts: Mapping[int, Any]) -> None:
        """Take `starts`, by position, and the counts that others left in `states`. Leave our views there."""
        params, counts = group["params"], self.of.get(id(group))
        is_known = counts is not None and counts.on_device == on_device and identical(counts.params, params)
        counts = counts if counts is not None and is_known else Counts(group, on_device)
        firsts = {id(param): position for position, param in reversed(list(enumerate(params)))}
        held = {position: states.get(params[position], {}).get(COUNT_KEY) for position in firsts.values()}
        foreign = {p: count for p, count in held.items() if count is not None and not counts.holds(p, count)}
        for position, view in counts.adopt({**foreign, **starts}).items() if foreign or starts else ():
            states[params[position]][COUNT_KEY] = view
        if is_known and foreign.keys() - starts.keys():
            self.replaced.add(id(group))
        self.of[id(group)] = counts
