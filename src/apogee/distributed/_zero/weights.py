"""The model's weights as columns of a job."""

from __future__ import annotations

import copy
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.table import pack
from apogee._runtime import backend
from apogee._runtime.versions import metadata_guard
from apogee.distributed._zero.layout import Range, Slot, cut


class _Kept(NamedTuple):
    places: Any
    guard: Callable[..., bool]
    plan: Plan
    column: int  # of the views of a passing buffer
    offsets: list[int]  # theirs, in bytes


class Weights:
    """Ranges of some slots' weights, and the plan that last worked on them.

    Cutting views costs the host more than the kernels take, but a kept view would keep a weight or a passing buffer
    alive. Kernels need only addresses, so their plan is kept without its tensors, and serves while no weight has moved.
    """

    def __init__(self, slots: Sequence[Slot], spans: Sequence[Range | None]) -> None:
        self._slots, self._spans, self._params = slots, spans, [slot.param for slot in slots]
        self._kept: _Kept | None = None

    def vectors(self, device: torch.device) -> list[Tensor]:
        """Of the whole weights. Those with gaps, or on another device, are copies."""
        return [slot.flat(slot.param, device) for slot in self._slots]

    def pieces(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        return list(map(cut, vectors, self._spans))

    def write_back(self, vectors: Sequence[Tensor]) -> None:
        for slot, vector in zip(self._slots, vectors):
            if vector.data_ptr() != slot.param.data_ptr():
                ordered = slot.ordered(slot.param.detach())
                ordered.copy_(vector.view(ordered.shape))

    def _places(self, others: Any) -> Any:
        return others, backend.requested(), list(map(Tensor.data_ptr, self._params))

    def keep(self, plan: Plan, vectors: Sequence[Tensor], others: Any, buffer: Tensor, column: int) -> None:
        """`column` has views of `buffer`, which may lie elsewhere next time. `others` stands for the other columns."""
        self._kept, places = None, self._places(others)
        by_kernels = all(section.gpu is not None for section in plan.layout.sections)
        if by_kernels and list(map(Tensor.data_ptr, vectors)) == places[-1]:
            bare, offsets = copy.copy(plan), [view.data_ptr() - buffer.data_ptr() for view in plan.lists[column]]
            bare.lists = bare.placed = bare.shards = []
            self._kept = _Kept(places, metadata_guard(self._params), bare, column, offsets)

    def recall(self, others: Any, buffer: Tensor) -> Plan | None:
        kept = self._kept
        if kept is None or kept.places != self._places(others) or not kept.guard(*self._params):
            return None
        addresses = list(kept.plan.addresses)
        addresses[kept.column] = pack(map(buffer.data_ptr().__add__, kept.offsets))
        kept.plan.addresses = tuple(addresses)
        return kept.plan
