"""What the classes of Apex's interface add to a fused optimizer."""

from __future__ import annotations

import importlib
from typing import Any, ClassVar, Mapping

import torch
from torch import Tensor

from apogee._multi_tensor.update import Control
from apogee._runtime.streams import outside_capture
from apogee.optim import _version_1
from apogee.optim._base import FusedOptimizer
from apogee.optim._checkpoint import SETTINGS_KEY
from apogee.optim._group_steps import GroupSteps
from apogee.optim._groups import COUNT_KEY, Closure, Group, State
from apogee.optim._kept_step import Bound, Cohort


class ExtensionFunction:
    """An attribute that gives subclasses a function of `amp_C`. That package builds on ours, so it loads late."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(importlib.import_module("amp_C"), self._name)


class ApexOptimizer(FusedOptimizer):
    """Beside each parameter's count, these keep one for each group, which clients read and write."""

    _MODES: ClassVar[tuple[str, ...]] = ()  # attributes that change the formula; a checkpoint must agree on them
    _MARK: ClassVar[str | None] = None  # a group key that every checkpoint of this kind has
    _CAPTURE_CURE = "Use FusedAdam(capturable=True) or FusedMixedPrecisionLamb, or make group['step'] a CUDA tensor."

    set_grad_none = True
    _overflow_flag: Tensor | None = None
    _last_skip: Tensor | None = None

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._group_steps = GroupSteps()

    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        """Update the parameters that have gradients. Returns what `closure` returns."""
        return self._fused_step(closure)

    def _default_state_dtype(self, weight: torch.dtype) -> torch.dtype:
        return torch.promote_types(weight, torch.float32)

    def _is_lean(self, group: Group) -> bool:
        return self._setting(group, "state_dtype") is torch.bfloat16

    def _dithers(self, cohort: Cohort) -> bool:
        return self._is_lean(cohort.group)

    def _has_group_step(self, group: Group) -> bool:
        return True

    def _uses_count(self, group: Group) -> bool:
        return bool(group["bias_correction"])

    def _moment_settings(self, group: Group, decoupled: Any) -> dict[str, Any]:
        return dict(
            lr=group["lr"], betas=group["betas"], eps=group["eps"], weight_decay=group["weight_decay"],
            bias_correction=bool(group["bias_correction"]), decoupled=bool(decoupled),
        )  # fmt: skip

    # Counts

    def _counts_on_device(self, group: Group, may_skip: bool) -> bool:
        return may_skip or isinstance(group.get("step"), Tensor)

    def _count_of_newborn(self, group: Group) -> Any:
        return 0 if self._group_steps.knows(group) else group.get("step", 0)

    def _count_of_uncounted(self, group: Group) -> Any:
        return group.get("step", 0)

    def _leaves_count_to_group(self, group: Group) -> bool:
        return "step" in group and not self._captured and not self._counts_on_device(group, self._may_skip())

    def _forget_other_groups(self) -> None:
        super()._forget_other_groups()
        self._group_steps.keep_only(self._groups_in_use(self._group_steps.groups()))

    def _follow_group_step(self, group: Group) -> None:
        """Obey a client's write, unless the parameters' own counts came with it."""
        counts = self._counts.of.get(id(group))
        if counts is not None and self._group_steps.was_written(group) and id(group) not in self._counts.replaced:
            counts.set_all(group.get("step", 0))
            self._group_steps.accept(group)

    def _device_of(self, group: Group) -> torch.device:
        return group["params"][0].device if group["params"] else self._first_device()

    def _begin_groups(self, may_skip: bool) -> dict[int, Any]:
        counters = {}
        for group in filter(self._has_group_step, self.param_groups):
            self._follow_group_step(group)
            if self._counts_on_device(group, may_skip):
                self._group_steps.place(group, self._device_of(group))
            counters[id(group)] = group.get("step", 0)
        self._counts.replaced.clear()
        return counters

    def _finish(self, bound: Bound, control: Control) -> None:
        for group in filter(self._has_group_step, self.param_groups):
            if not isinstance(group.get("step"), Tensor):
                group["step"] = group.get("step", 0) + 1
            self._group_steps.accept(group)
        super()._finish(bound, control)

    def _place_scalars(self, group: Group) -> None:
        super()._place_scalars(group)
        if "step" in group and group["params"] and self._counts_on_device(group, self._may_skip()):
            self._group_steps.place(group, self._device_of(group))

    # Apex's attributes

    def _overflow_report(self, skip: Tensor | None) -> Tensor | None:
        self._last_skip = skip
        return None if self._overflow_flag is None else self._dummy_overflow_buf

    @property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses to give to `amp_C`. It follows the parameters, which may move after construction."""
        device = self._first_device()
        if self._overflow_flag is None or self._overflow_flag.device != device:
            with outside_capture(device):
                self._overflow_flag = torch.zeros(1, dtype=torch.int32, device=device)
                if self._last_skip is not None:
                    self._overflow_flag.copy_(self._last_skip)
        return self._overflow_flag

    @_dummy_overflow_buf.setter
    def _dummy_overflow_buf(self, flag: Tensor) -> None:
        self._overflow_flag = flag

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Without an argument: drop the gradients if `set_grad_none` is on, else do what torch does by default."""
        if set_to_none is None and not self.set_grad_none:
            super().zero_grad()
        else:
            super().zero_grad(set_to_none is None or set_to_none)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            self._follow_group_step(group)
        saved = super().state_dict()
        saved[SETTINGS_KEY] = {mode: bool(getattr(self, mode)) for mode in self._MODES}
        for index, group in enumerate(self.param_groups):  # so that a load can tell if someone has edited the count
            if "step" in group:
                saved[SETTINGS_KEY][f"step of group {index}"] = group["step"]
            elif self._has_group_step(group):  # Megatron allocates the moments by loading them beside these groups
                saved["param_groups"][index]["step"] = 0
        return saved

    def _adapt_group(self, name: str, group: Group, theirs: Group, saved: Mapping[str, Any]) -> None:
        if self._MARK is not None and self._MARK not in theirs:
            raise ValueError(f"{name} has no {self._MARK!r}, so it is another kind of optimizer's.")
        for mode in self._MODES:
            theirs_on = theirs.get(mode, saved.get(SETTINGS_KEY, {}).get(mode))
            matters = mode == "moment_mode" or (group["weight_decay"] != 0) != (mode == "use_nvlamb")
            if theirs_on is not None and matters and bool(theirs_on) != bool(self._setting(group, mode)):
                raise ValueError(
                    f"{name} was saved with {mode}={bool(theirs_on)}, and would train differently here. "
                    f"Set optimizer.{mode} = {bool(theirs_on)} before loading it."
                )

    def _adapt_states(self, saved: Mapping[str, Any], groups: list[Group], states: dict[Any, State]) -> None:
        for index, (group, present) in enumerate(zip(groups, self.param_groups)):
            own = [states[param] for param in group["params"] if param in states]
            counts = [int(state[COUNT_KEY]) for state in own if COUNT_KEY in state]
            has_step = "step" in saved["param_groups"][index]
            if has_step and self._only_step_was_written(saved, index, present):
                for state in own:
                    state.pop(COUNT_KEY, None)
            elif self._has_group_step(group) and (counts or has_step or "step" in self.defaults):
                group["step"] = max([*counts, int(group["step"]) if has_step else 0])
            if "step" in group:
                group["step"] = int(group["step"])
            if self._counts_steps(group) and self._uses_count(group) and len(counts) < len(own) and not has_step:
                raise ValueError(
                    f"state_dict has moments for group {index}, but no 'step' for it or for each of its parameters, "
                    "so this optimizer cannot tell how far it had got."
                )
            if isinstance(present.get("step"), Tensor):  # that form is this optimizer's choice
                group["step"] = torch.tensor([group.get("step", 0)], dtype=torch.int32, device="cpu")

    def _only_step_was_written(self, saved: Mapping[str, Any], index: int, present: Group) -> bool:
        """Whether someone gave the group in `saved` another count, and its parameters none.

        torch.distributed.checkpoint leaves that when it loads a checkpoint of Apex's format, and so does Megatron.
        """
        theirs, counts = saved["param_groups"][index], self._counts.of.get(id(present))
        if int(theirs["step"]) != int(saved.get(SETTINGS_KEY, {}).get(f"step of group {index}", theirs["step"])):
            return True
        held = [saved["state"].get(key, {}).get(COUNT_KEY) for key in theirs["params"]]
        if (
            counts is None
            or counts.was_edited()
            or not all(c is None or counts.holds(*(p, c)) for p, c in enumerate(held))
        ):
            return False
        adds_nothing = SETTINGS_KEY not in saved and all(c is None or int(c) == int(theirs["step"]) for c in held)
        return (
            adds_nothing or self._group_steps.was_written(present) or int(theirs["step"]) != int(present.get("step", 0))
        )

    def _after_load(self, saved: Mapping[str, Any]) -> None:
        super()._after_load(saved)
        for group in self.param_groups:
            self._group_steps.accept(group)

    def __getstate__(self) -> dict[str, Any]:
        for group in self.param_groups:
            self._follow_group_step(group)
        kept = {name: vars(self)[name] for name in ("set_grad_none", *self._MODES) if name in vars(self)}
        return {**super().__getstate__(), **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = "_rates" not in vars(self)
        super().__setstate__(state)
        if is_copy:
            _version_1.migrate(self)
            for group in self.param_groups:
                self._place_scalars(group)
                self._group_steps.accept(group)
