"""The parameter lists of an optimizer whose 16-bit parameters have given their places to float32 masters."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import HALVES
from apogee.amp._stand_ins import StandIns
from apogee.optim._checkpoint import require_shape


class MasterLists:
    """The `fp16` lists hold the model's 16-bit parameters, and the `fp32_from_fp16` lists their masters."""

    def __init__(self, optimizer: Any, verbose: bool) -> None:
        self.optimizer, self.verbose = optimizer, verbose
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        self.all_fp16_params: list[Tensor] = []
        self.all_fp32_from_fp16_params: list[Tensor] = []
        self.all_fp32_from_fp32_params: list[Tensor] = []
        self._stand_ins = StandIns()
        self._seen: dict[int, Tensor] = {}  # the tensors that are optimized, by id
        self._adopt_parameters()

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    def _adopt_parameters(self) -> None:
        """Take in the trainable parameters not yet seen: all at first, later those that were unfrozen or added."""
        groups = self.optimizer.param_groups
        new = [p for group in groups for p in group["params"] if id(p) not in self._seen and p.requires_grad]
        if not new and len(groups) == len(self.fp16_groups):
            return
        for param in new:
            if param.dtype not in (*HALVES, torch.float32):
                raise TypeError(f"Wrapped parameters must be float32, float16 or bfloat16. Received {param.type()}")
        replacements = {id(param): param for param in new}
        halves = [param for param in replacements.values() if param.dtype in HALVES]
        for param, master in zip(halves, self._stand_ins.add(halves)):
            replacements[id(param)], state = master, self.optimizer.state
            if param in state:
                state[master] = {key: _widened(value) for key, value in state.pop(param).items()}
        self._seen.update({id(param): param for param in replacements.values()})
        for index, group in enumerate(groups):
            self.maybe_print(f"FP16_Optimizer processing param group {index}:")
            for position, param in enumerate(group["params"]):
                if id(param) in replacements:
                    self.maybe_print(f"FP16_Optimizer received {param.type()} with {param.size()}")
                    group["params"][position] = replacements[id(param)]
        self._fill_lists()

    def _fill_lists(self) -> None:
        """In the optimizer's order, so that a checkpoint does not depend on when a parameter was adopted."""
        groups = [[p for p in dict.fromkeys(g["params"]) if id(p) in self._seen] for g in self.optimizer.param_groups]
        self._stand_ins.serve(self.optimizer)
        weight_of = self._stand_ins.weight_of
        self.fp32_from_fp32_groups[:] = [[p for p in group if id(p) not in weight_of] for group in groups]
        self.fp32_from_fp16_groups[:] = [[p for p in group if id(p) in weight_of] for group in groups]
        self.fp16_groups[:] = [[weight_of[id(p)] for p in group] for group in self.fp32_from_fp16_groups]
        self.all_fp16_params[:] = _joined(self.fp16_groups)
        self.all_fp32_from_fp16_params[:] = _joined(self.fp32_from_fp16_groups)
        self.all_fp32_from_fp32_params[:] = _joined(self.fp32_from_fp32_groups)

    def _master_params_to_model_params(self) -> None:
        self._stand_ins.overwrite_weights()

    def _matching_masters(self, saved: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """The saved masters as one list, once they are known to fit."""
        theirs, ours = [len(group) for group in saved], [len(group) for group in self.fp32_from_fp16_groups]
        if theirs != ours:
            raise ValueError(
                f"state_dict['fp32_from_fp16'] has groups of {theirs} masters, but this optimizer's have {ours}. "
                "The same parameters must be 16-bit and trainable as when it was saved."
            )
        for index, (values, masters) in enumerate(zip(saved, self.fp32_from_fp16_groups)):
            for position, (value, master) in enumerate(zip(values, masters)):
                require_shape(f"state_dict['fp32_from_fp16'][{index}][{position}]", value, "its parameter", master)
        return _joined(saved)


def _joined(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group]


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value
