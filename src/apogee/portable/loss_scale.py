"""The dynamic loss scale with hysteresis."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee.runtime.rules import HysteresisRule


def update(scale: Tensor, growth: Tensor, patience: Tensor, found_inf: Tensor, rule: HysteresisRule) -> None:
    """Shrink the scale once the patience for overflows is spent, and grow it after a run of clean steps."""
    scale, growth, patience = (tensor.data.view(()) for tensor in (scale, growth, patience))
    overflow = found_inf.view(()) > 0
    patience.sub_(1).masked_fill_(~overflow, rule.hysteresis)
    due = (growth.add_(1) == rule.growth_interval) & ~overflow
    growth.masked_fill_(overflow | due, 0)
    grown = (scale.double() * rule.growth_factor).float()
    shrunk = (scale.double() * rule.backoff_factor).float()
    shrunk.masked_fill_(shrunk < torch.finfo(torch.float32).tiny, 0.0)
    kept = torch.where(due & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(overflow & (patience <= 0), shrunk, kept))
