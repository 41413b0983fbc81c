"""What torch's GradScaler records about an optimizer, and how it finds the gradients. Neither is public."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Dict, Iterable, Iterator, List

import torch
from torch import Tensor

from apogee.optim._groups import Group

Record = Dict[str, Any]


def record(scaler: Any, optimizer: torch.optim.Optimizer) -> Record | None:
    """None without an enabled scaler."""
    return scaler._per_optimizer_states[id(optimizer)] if scaler is not None and scaler.is_enabled() else None


def require_fresh(record: Record) -> None:
    if record["stage"].name != "READY":
        raise RuntimeError(
            f"This optimizer is already {record['stage'].name.lower()} since the scaler's last update()."
        )


def inverse_scale(scaler: Any) -> Tensor:
    if scaler._scale is None:
        raise RuntimeError("The scaler has no scale yet. Call backward on scaler.scale(loss) first.")
    return scaler._scale.reciprocal().reshape(())


def report(record: Record, found_inf: dict[torch.device, Tensor]) -> None:
    record["found_inf_per_device"], record["stage"] = found_inf, type(record["stage"]).UNSCALED


class Groups(List[Group]):
    """`param_groups`, which is all that `scaler.unscale_` asks of an optimizer, even on a rank without gradients.

    When it does, we unscale, and show it one gradient in place of ours: their norm, which tells of an overflow.
    """

    def __init__(self, groups: Iterable[Group], optimizer: Any) -> None:
        super().__init__(groups)
        self._optimizer = weakref.ref(optimizer)

    def __iter__(self) -> Iterator[Group]:
        caller = sys._getframe(1)
        optimizer = self._optimizer() if caller.f_code.co_name == "_unscale_grads_" else None
        if optimizer is None or "inv_scale" not in caller.f_locals:
            return super().__iter__()
        optimizer.unscale_grads(inv_scale=caller.f_locals["inv_scale"])
        norm = optimizer.grad_norm()
        probe = torch.zeros_like(norm)
        probe.grad = norm
        return iter([{"params": [probe]}])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (self[:],)
