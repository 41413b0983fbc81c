"""Who has a parameter's gradient, if `.grad` does not."""

from __future__ import annotations

import abc
import weakref
from typing import Iterable, Sequence

from torch import Tensor


class Owner(abc.ABC):
    """An optimizer's gradients, divided among the ranks. All ranks call its methods together."""

    @abc.abstractmethod
    def norm_of(self, params: Sequence[Tensor], order: float) -> Tensor: ...

    @abc.abstractmethod
    def multiply_some(self, params: Sequence[Tensor], factor: Tensor) -> None: ...

    @abc.abstractmethod
    def release(self) -> None:
        """Leave the gradients to a successor."""


by_id: dict[int, weakref.ref[Owner]] = {}  # a plain dict, which torch.compile can see to be empty


def claim(owner: Owner, params: Sequence[Tensor]) -> None:
    for previous in split(params)[0]:
        if previous is not owner:
            previous.release()
    by_id.update(dict.fromkeys(map(id, params), weakref.ref(owner, _forget)))


def disown(owner: Owner) -> None:
    for key in [key for key, reference in by_id.items() if reference() is owner]:
        del by_id[key]


def _forget(dead: weakref.ref[Owner]) -> None:
    for key, reference in list(by_id.items()):
        if reference is dead:
            by_id.pop(key, None)


def split(params: Iterable[Tensor]) -> tuple[dict[Owner, list[Tensor]], list[Tensor]]:
    """The parameters of each owner, and those that have none."""
    owned: dict[Owner, list[Tensor]] = {}
    free: list[Tensor] = []
    for param in params:
        reference = by_id.get(id(param))
        owner = None if reference is None else reference()
        (free if owner is None else owned.setdefault(owner, [])).append(param)
    return owned, free
