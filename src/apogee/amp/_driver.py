"""All that amp asks of the update driver of our own optimizers. For any other optimizer, these do the plain thing."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from apogee._runtime.unreduced import KeptGradients
from apogee.amp import _methods
from apogee.optim._base import FusedOptimizer
from apogee.optim._groups import COUNT_KEY, MASTER_KEY, Group, State
from apogee.optim.novograd import NORM_KEY


def _fused_inside(optimizer: Any) -> FusedOptimizer | None:
    """The optimizer of ours that this is, or that it wraps as LARC does."""
    inner = getattr(optimizer, "optim", optimizer)
    return inner if isinstance(inner, FusedOptimizer) else None


def kept_gradients(optimizer: Any) -> KeptGradients | None:
    return getattr(optimizer, "_kept_gradients", None)


def offer_masters(optimizer: Any, masters: Any) -> None:
    """With `masters.weight_of` and `masters.fingerprints`, the update reads and writes the model's weights too."""
    if isinstance(optimizer, FusedOptimizer):
        optimizer._stand_ins = masters


def serves_the_model(optimizer: Any, masters: Any) -> bool:
    """Whether a step keeps `masters` and their weights alike, and runs no code of the user's that could part them."""
    if not isinstance(optimizer, FusedOptimizer) or optimizer._stand_ins is not masters:
        return False
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    own = _methods.own_attribute(optimizer, "step")  # a scheduler's counter has the module of the step that it wraps
    steps = [vars(owner)["step"], *([] if own is None else [own])]
    module = vars(sys.modules["torch.optim.optimizer"])
    hooks = [vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    hooks += [module.get(f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]
    return all(getattr(step, "__module__", "").startswith("apogee.") for step in steps) and not any(hooks)


def unscales_itself(optimizer: Any) -> bool:
    """FusedSGD can step on the model's gradients while they are scaled, so that the masters need none."""
    return isinstance(optimizer, FusedOptimizer) and optimizer._reads_model_gradients


def gradient_scale(optimizer: Any) -> float | None:
    """What such an optimizer's gradients are scaled by, if a backward has set that since its last step."""
    return optimizer.most_recent_scale if optimizer.scale_set_by_backward else None


def set_gradient_scale(optimizer: Any, scale: float | None) -> None:
    optimizer.most_recent_scale, optimizer.scale_set_by_backward = scale or 1.0, scale is not None


def note_skipped_step(optimizer: Any) -> None:
    fused = _fused_inside(optimizer)
    if fused is not None:
        fused.skipped_steps.add_(1)
    # A scheduler counts calls inside the step that was left out, and would warn.
    optimizer._opt_called = True
    if hasattr(_methods.own_attribute(optimizer, "step"), "_with_counter"):
        optimizer._step_count += 1


def state_dtype(optimizer: Any, param: Tensor, group: Group) -> torch.dtype:
    fused = _fused_inside(optimizer)
    return param.dtype if fused is None else fused._state_dtype(param, group)


def chooses_state_dtype(optimizer: Any) -> bool:
    return getattr(_fused_inside(optimizer), "state_dtype", None) is not None


def recast_state(optimizer: Any, param: Tensor, group: Group, state: State) -> State:
    """`state` as the optimizer keeps it for `param`. Counts, its own masters and norms keep their dtypes."""
    dtype, kept = state_dtype(optimizer, param, group), (COUNT_KEY, MASTER_KEY, NORM_KEY)
    return {
        key: value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() and key not in kept else value
        for key, value in state.items()
    }


def swap_params(optimizer: Any, replacements: dict[int, Tensor]) -> None:
    """Give each tensor's place and state to its replacement, which goes by its id."""
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            new = group["params"][position] = replacements.get(id(old), old)
            if new is not old and old in optimizer.state:
                state = optimizer.state.pop(old)
                state.pop(MASTER_KEY, None)
                optimizer.state[new] = recast_state(optimizer, new, group, state)
