"""The dynamic loss scale with hysteresis."""

import torch
import triton.language as tl

from apogee.kernels.scalars import not_finite, scalar
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import HysteresisRule


@Kernel
def hysteresis_kernel(
    scale_ptr, growth_ptr, patience_ptr, found_inf_ptr, growth_factor, backoff_factor, growth_interval, hysteresis,
    TINY: tl.constexpr,
):  # fmt: skip
    scale = tl.load(scale_ptr)
    overflow = tl.load(found_inf_ptr) > 0
    patience = tl.where(overflow, tl.load(patience_ptr) - 1, hysteresis)
    clean_steps = tl.where(overflow, 0, tl.load(growth_ptr) + 1)
    due = (clean_steps == growth_interval) & (clean_steps > 0)
    grown = (scale.to(tl.float64) * scalar(growth_factor, tl.float64)).to(tl.float32)
    shrunk = (scale.to(tl.float64) * scalar(backoff_factor, tl.float64)).to(tl.float32)
    scale = tl.where(due, tl.where(not_finite(grown), scale, grown), scale)
    scale = tl.where(overflow & (patience <= 0), tl.where(shrunk < TINY, 0.0, shrunk), scale)
    tl.store(scale_ptr, scale)
    tl.store(growth_ptr, tl.where(due, 0, clean_steps))
    tl.store(patience_ptr, patience)


def update(
    scale: torch.Tensor, growth: torch.Tensor, patience: torch.Tensor, found_inf: torch.Tensor, rule: HysteresisRule
) -> None:
    tiny = torch.finfo(torch.float32).tiny
    hysteresis_kernel.launch(1, scale.device, scale, growth, patience, found_inf, *rule, tiny, warps=1, double=True)
