"""An optimizer around another."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from apogee.optim._groups import Group


class OptimizerWrapper(torch.optim.Optimizer):
    """It derives from Optimizer so that schedulers take it. Groups, state and hooks are all the inner optimizer's."""

    _INNER: ClassVar[str]  # the attribute that holds it
    _SAVED: ClassVar[tuple[str, ...]] = ()  # the other attributes that copies keep

    @property
    def _inner(self) -> Any:
        return getattr(self, self._INNER)

    def __getattr__(self, name: str) -> Any:
        if name == "defaults" or name.startswith("_optimizer_"):  # the latter are torch's hook tables
            return getattr(self._inner, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (self._INNER, *self._SAVED)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if self._INNER in state:
            vars(self).update(state)
        else:
            self._inner.__setstate__(state)

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self._inner.state

    @state.setter
    def state(self, state: Any) -> None:
        self._inner.state = state

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._inner.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        self._inner.add_param_group(param_group)
