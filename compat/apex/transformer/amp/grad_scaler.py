from __future__ import annotations

import inspect
from typing import Any, Dict

import torch
import torch.distributed as dist
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._collectives import start_reduce
from apex.transformer._device import current_device
from apogee._runtime.versions import TORCH

Flags = Dict[torch.device, Tensor]


def _unscales_itself(optimizer: Any) -> bool:
    return getattr(optimizer, "_custom_amp_unscale_grads", False)


def _is_given_the_scaler(optimizer: Any) -> bool:
    return TORCH < (2, 0) or "grad_scaler" in inspect.signature(optimizer.step).parameters


class GradScaler(torch.cuda.amp.GradScaler):
    """torch's GradScaler, where an overflow on one rank of a model skips the step and lowers the scale on all."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        options = init_scale, growth_factor, backoff_factor, growth_interval, enabled
        if TORCH >= (2, 3):
            torch.amp.GradScaler.__init__(self, "cuda" if torch.cuda.is_available() else "cpu", *options)
        else:
            super().__init__(*options)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled():
            return super().step(optimizer, *args, **kwargs)
        record = self._per_optimizer_states[id(optimizer)]
        scales_in_step = getattr(optimizer, "_step_supports_amp_scaling", False) and not _unscales_itself(optimizer)
        if record["stage"].name == "READY" and not scales_in_step:
            self.unscale_(optimizer)
        if record["stage"].name == "UNSCALED":
            self._agree(record["found_inf_per_device"])
        elif record["stage"].name == "READY" and _is_given_the_scaler(optimizer):
            # Apogee's optimizers check their own gradients, and add this flag to what they find.
            optimizer.found_inf = next(iter(self._check_inf_per_device(optimizer).values()))
            try:
                return super().step(optimizer, *args, **kwargs)
            finally:
                del optimizer.found_inf
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if self.is_enabled() and new_scale is None and self._per_optimizer_states:
            self._agree(*(record["found_inf_per_device"] for record in self._per_optimizer_states.values()))
        super().update(new_scale)

    def _agree(self, *findings: Flags) -> None:
        """Set each flag to the largest on any rank of the model."""
        scale, _ = self._check_scale_growth_tracker("step")
        for flags in findings:
            if not flags:  # this rank has no gradients
                flags[scale.device] = torch.zeros_like(scale)
        every = [flag for flags in findings for flag in flags.values()]
        largest = torch.stack([flag.to(scale.device).reshape(()) for flag in every]).amax(0, keepdim=True)
        start_reduce(largest, parallel_state.get_model_parallel_group(), dist.ReduceOp.MAX)()
        for flag in every:
            flag.copy_(largest[0])

    def _check_scale_growth_tracker(self, funcname: str) -> tuple[Tensor, Tensor]:
        if self._scale is None:  # only the last stage of a pipeline ever scales a loss
            self._lazy_init_scale_growth_tracker(current_device())
        return super()._check_scale_growth_tracker(funcname)

    def _check_inf_per_device(self, optimizer: Any) -> Any:
        flags: Any = super()._check_inf_per_device(optimizer)
        self._agree(flags)
        return flags

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Flags:
        if _unscales_itself(optimizer):
            return optimizer.unscale_grads(inv_scale, found_inf, allow_fp16)
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
