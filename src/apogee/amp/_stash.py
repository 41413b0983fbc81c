"""`optimizer._amp_stash`: a step's state, under the names that Apex's clients read."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import HALVES
from apogee.amp._step import Overflow, Phase, Step
from apogee.optim._apex import ExtensionFunction


class AmpOptimizerState:
    """An empty holder of attributes, which some clients build and fill themselves."""


def parameter_lists(step: Step, optimizer: Any) -> dict[str, list[Any]]:
    """In these names, "fp16" means either 16-bit dtype."""
    if not step.with_masters:
        halves = [param for param in step.direct if param.dtype in HALVES]
        return {"all_fp16_params": halves, "all_fp32_params": [p for p in step.direct if p.dtype not in HALVES]}
    groups, weight_of = [list(dict.fromkeys(g["params"])) for g in optimizer.param_groups], step.masters.weight_of
    masters = [[param for param in params if id(param) in weight_of] for params in groups]
    floats = [[param for param in params if id(param) not in weight_of and param.requires_grad] for params in groups]
    return {
        "fp16_groups": [[weight_of[id(master)] for master in group] for group in masters],
        "fp32_from_fp16_groups": masters,
        "fp32_from_fp32_groups": floats,
        "all_fp16_params": list(step.masters.weights),
        "all_fp32_from_fp16_params": list(step.masters.masters),
        "all_fp32_from_fp32_params": [param for group in floats for param in group],
    }


class Stash(AmpOptimizerState):
    multi_tensor_scale = ExtensionFunction("multi_tensor_scale")
    multi_tensor_l2norm = ExtensionFunction("multi_tensor_l2norm")

    def __init__(self, step: Step, optimizer: Any, device: torch.device) -> None:
        self._step, self._optimizer = step, weakref.ref(optimizer)
        self.dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)

    @property
    def already_patched(self) -> bool:
        """Whether the next step is to be skipped."""
        return self._step.overflow is not None

    @already_patched.setter
    def already_patched(self, skips: bool) -> None:
        self._step.overflow = (self._step.overflow or Overflow(0, None, [])) if skips else None

    def __getattr__(self, name: str) -> Any:
        """What clients assign under these names is theirs to read back, and changes nothing."""
        if name == "lazy_init_called":
            return self._step.is_set_up
        if name == "params_have_scaled_gradients":
            return self._step.phase is Phase.DELAYED
        if name.endswith("_grad_stash"):  # the gradients set aside, aligned with the list of the same stem
            params: list[Tensor] = getattr(self, name.replace("grad_stash", "params"))
            return [self._step.gradients.aside.get(id(param)) for param in params]
        lists = parameter_lists(self._step, self._optimizer()) if "fp" in name and self._step.is_set_up else {}
        if name not in lists:
            raise AttributeError(f"_amp_stash has no attribute {name!r}")
        return lists[name]
