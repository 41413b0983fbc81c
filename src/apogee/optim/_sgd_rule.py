"""What `SGD` and `FusedSGD` share."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from apogee._multi_tensor import formulas
from apogee._multi_tensor.update import Update
from apogee.optim._base import FusedOptimizer
from apogee.optim._groups import COUNT_KEY, Group


class SgdRule(FusedOptimizer):
    """Only under dampening does a first step differ from one on a buffer of zeros, so only then is it counted."""

    _SPARSE_ERROR = None
    _ROUNDS_STEP: ClassVar[bool] = False

    wd_after_momentum = False

    def _rule(self, group: Group) -> tuple[Update, dict[str, Any]]:
        settings = dict(
            lr=group["lr"], momentum=group["momentum"], dampening=group["dampening"], nesterov=bool(group["nesterov"]),
            weight_decay=group["weight_decay"], has_momentum=_is_on(group["momentum"]),
            decay_after_momentum=bool(self._setting(group, "wd_after_momentum")), rounds_step=self._ROUNDS_STEP,
        )  # fmt: skip
        return Update(formulas.sgd, _is_dampened(group), True), settings

    def _form(self, group: Group, may_skip: bool) -> Any:
        form = super()._form(group, may_skip)
        return form._replace(other=(self._stand_ins, self._reads_model_gradients, _is_dampened(group)))

    def _counts_steps(self, group: Group) -> bool:
        return _is_dampened(group)

    def _uses_count(self, group: Group) -> bool:
        return False  # a missing one is no fault

    def _counts_on_device(self, group: Group, may_skip: bool) -> bool:
        return True  # so that a step can always be captured

    def _count_of_newborn(self, group: Group) -> Any:
        return 0

    def _count_of_uncounted(self, group: Group) -> Any:
        return 1

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # Torch and Apex know a new buffer by its absence. One stays new while all its steps are skipped.
        dampened = {key for group in saved["param_groups"] if _is_dampened(group) for key in group["params"]}
        saved["state"] = {
            k: state for k, state in saved["state"].items() if k not in dampened or state.get(COUNT_KEY, 1)
        }
        return saved


def _is_on(value: Any) -> bool:
    """A tensor counts as on, since asking for its value could wait for a GPU."""
    return isinstance(value, Tensor) or bool(value != 0)


def _is_dampened(group: Group) -> bool:
    return _is_on(group["dampening"]) and _is_on(group["momentum"])
