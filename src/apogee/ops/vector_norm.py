"""The norm of a whole tensor list."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from apogee.ops.dispatch import choose, scalar_for
from apogee.ops.plan import Plan
from apogee.portable import vector_norm
from apogee.runtime.rules import Scalar


class NormSummary(NamedTuple):
    """Scalar tensors, left on the device."""

    norm: Tensor
    factor: Tensor  # what unscales and clips the tensors in one product
    overflow: Tensor  # 1 if the norm is inf or NaN, else 0


def home_device(plan: Plan) -> torch.device:
    """Where results over all the tensors go: the first accelerator among them, if any."""
    devices = [section.device for section in plan.sections]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def row_squares(plan: Plan, device: torch.device, flag: Tensor | None = None) -> Tensor:
    """Each tensor's sum of squares."""
    return plan.join(plan.run(vector_norm.row_totals, 1.0, flag=flag), device)


def summarize(
    squares: Tensor, max_norm: Scalar = math.inf, inv_scale: Scalar = 1.0, flag: Tensor | None = None
) -> Tensor:
    function = choose(vector_norm.summarize, squares)
    kernel = function is not vector_norm.summarize
    limit, factor = (scalar_for(value, squares.device, kernel) for value in (max_norm, inv_scale))
    return function(squares, limit, factor, flag)


def global_norm(plan: Plan, device: torch.device, max_norm: Scalar = math.inf, inv_scale: Scalar = 1.0) -> NormSummary:
    """Measure the 2-norm of the plan's one list times `inv_scale`, reading each tensor once."""
    squares = plan.join(plan.run(vector_norm.row_totals, inv_scale), device, ordered=False)
    return NormSummary(*summarize(squares, max_norm, inv_scale).unbind())
