"""Finding each parameter's state without hashing the parameter, which runs Python code in torch."""

from __future__ import annotations

import operator
from typing import Any, Callable, List, Mapping, Sequence

from torch import Tensor

from apogee.optim._cohort import State

Reader = Callable[[int, Sequence[Tensor]], List[State]]


def _identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class StateIndex:
    """Remembers where in the state dict each group's parameters come. It holds no state, so clients can free any."""

    def __init__(self) -> None:
        self._keys: list[Tensor] = []
        self._positions: dict[int, int] = {}
        self._groups: dict[int, tuple[list[Tensor], list[int]]] = {}

    def reader(self, state: Mapping[Tensor, State]) -> Reader:
        """A function from a group's index and parameters to their states, valid until `state` changes."""
        keys, values = list(state), [*state.values(), {}]  # the last stands for a parameter without state
        if not _identical(keys, self._keys):
            self._keys, self._positions, self._groups = keys, {id(key): at for at, key in enumerate(keys)}, {}

        def states_of(index: int, params: Sequence[Tensor]) -> list[State]:
            known, positions = self._groups.get(index, ([], []))
            if not _identical(params, known):
                positions = [self._positions.get(id(param), -1) for param in params]
                self._groups[index] = (list(params), positions)
            return list(map(values.__getitem__, positions))

        return states_of
