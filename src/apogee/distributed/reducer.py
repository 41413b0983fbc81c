"""Averaging over the ranks when the caller says so."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from apogee.distributed._bucket import Recipe
from apogee.distributed._groups import require_group
from apogee.distributed._round import Round
from apogee.distributed._schedule import Schedule
from apogee.distributed.flat import broadcast_parameters, extract_tensors, flat_dist_call


class Reducer:
    """Averages a module's gradients, or the tensors in any nesting of iterables, on each call of `reduce`.

    A module first gets the parameters of rank 0. A gradient that some ranks lack counts as zero there.
    """

    def __init__(self, module_or_grads_list: Any) -> None:
        self.module: nn.Module | None = None
        if isinstance(module_or_grads_list, nn.Module):
            require_group("Reducer")
            self.module = module_or_grads_list
            broadcast_parameters(list(self.module.parameters()))
        else:
            self.grads: list[Tensor] = []
            extract_tensors(module_or_grads_list, self.grads)

    def reduce(self) -> None:
        require_group("Reducer")
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
        else:
            schedule = Schedule([], list(self.module.parameters()))
            Round(schedule, Recipe(before=1.0, after=1 / dist.get_world_size())).finish(group=None)
