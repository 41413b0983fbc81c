"""Who has which master weight. `_multi_tensor.masters` keeps the two in step."""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import masters
from apogee._runtime.tensors import HALVES
from apogee.optim._groups import MASTER_KEY, Group, State


class Masters:
    """For masters that stand in their parameters' states. Before a parameter has state, its master waits here."""

    def __init__(self) -> None:
        self.waiting: dict[Tensor, Tensor] = {}
        self._seeds: dict[Tensor, Tensor] = {}
        self._prints: dict[Tensor, Tensor] = {}

    def seed(self, params: Iterable[Tensor]) -> None:
        """Hold on to float32 weights, at no cost, in case they are converted to 16 bits before the first step."""
        self._seeds.update({p: p.detach() for p in params if p.requires_grad and p.dtype is torch.float32})

    def find(self, param: Tensor, state: State) -> Tensor | None:
        master = state.get(MASTER_KEY)
        return self.waiting.get(param) if master is None else master

    def provide(self, pairs: Sequence[tuple[Tensor, State]]) -> list[Tensor]:
        """The masters of these 16-bit parameters, with their fingerprints up to date."""
        found, unwatched = [], []
        for param, state in pairs:
            master, known = self.find(param, state), self._prints.get(param)
            if master is None or not _fits(master, param):
                start = self._seeds.pop(param, None) if master is None else master
                usable = start is not None and start.shape == param.shape and start.device.type != "meta"
                master = self.waiting[param] = masters.new_master(param, start if usable else None)
                state.pop(MASTER_KEY, None)
                known = None
            found.append(master)
            if masters.fingerprints_for(param, known) is not known:
                unwatched.append((param, master))
        self.prefer_weights(unwatched)
        return found

    def take(self, pairs: Sequence[tuple[Tensor, Tensor]], states: Mapping[Tensor, State]) -> None:
        """Enter masters from elsewhere. The model may get the weights that go with them before or after."""
        self.prefer_weights(pairs)
        for param, master in pairs:
            self._seeds.pop(param, None)
            if states.get(param):
                states[param][MASTER_KEY] = master
            else:
                self.waiting[param] = master

    def prefer_weights(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        params = [param for param, _ in pairs]
        prints = [masters.fingerprints_for(param, self._prints.get(param)) for param in params]
        masters.run(masters.prefer_weights, [master for _, master in pairs], params, prints)
        self._prints.update(zip(params, prints))

    def fingerprints(self, param: Tensor) -> Tensor:
        return self._prints[param]

    def keep_only(self, groups: Sequence[Group], states: Mapping[Tensor, State]) -> None:
        """Drop what belongs to no 16-bit parameter any more, and the masters that have moved into the states."""
        if not (self.waiting or self._seeds or self._prints):
            return
        halves = {param for group in groups for param in group["params"] if param.dtype in HALVES}
        self._seeds = {param: seed for param, seed in self._seeds.items() if param in halves and param.requires_grad}
        self._prints = {param: prints for param, prints in self._prints.items() if param in halves}
        self.waiting = {p: m for p, m in self.waiting.items() if p in halves and MASTER_KEY not in states.get(p, ())}


def _fits(master: Tensor, param: Tensor) -> bool:
    return master.numel() == param.numel() and master.device == param.device and master.dtype not in HALVES
