"""What torch's GradScaler records about an optimizer. It has no public way to read or write that."""

from __future__ import annotations

from typing import Any, Dict, Iterable

import torch
from torch import Tensor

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


def undo_unscale(scaler: Any, record: Record, params: Iterable[Tensor]) -> None:
    """Scale the gradients that `scaler.unscale_` found in `.grad` again, so that they match those in the buckets."""
    if not record["found_inf_per_device"]:
        return
    grads = [param.grad for param in params if param.grad is not None]
    if not grads:
        raise RuntimeError(
            "scaler.unscale_(optimizer) reached only the gradients in .grad, and these have since been added to scaled "
            "ones. Call optimizer.unscale_grads(grad_scaler=scaler) in its place."
        )
    for grad in grads:
        grad.mul_(scaler._scale.to(grad.device).reshape(()))
