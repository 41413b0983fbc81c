"""`load_state_dict`: read and check everything, and only then change the optimizer, in place.

A captured graph goes on writing the tensors that it saw, so those get the loaded values.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.masters import new_master
from apogee._runtime.shards import specs_of
from apogee.optim import _checkpoint
from apogee.optim._groups import COUNT_KEY, MASTER_KEY, Group, State
from apogee.optim._rates import load_rates

if TYPE_CHECKING:
    from apogee.optim._base import FusedOptimizer


def run_hooks(optimizer: torch.optim.Optimizer, event: str, saved: dict[str, Any]) -> dict[str, Any]:
    """`saved` after the hooks that newer torch lets users register."""
    for hook in getattr(optimizer, f"_optimizer_{event}_hooks", {}).values():
        result = hook(optimizer, saved)
        saved = saved if result is None else result
    return saved


def replace_groups(optimizer: torch.optim.Optimizer, loaded: Sequence[Group]) -> None:
    load_rates(optimizer.param_groups, loaded)
    for group, new in zip(optimizer.param_groups, loaded):
        group.clear()  # in place: schedulers and wrappers may hold the dicts
        group.update(new)


def load(optimizer: FusedOptimizer, state_dict: Mapping[str, Any]) -> None:
    saved = run_hooks(optimizer, "load_state_dict_pre", dict(state_dict))
    with torch.no_grad():
        groups = _checkpoint.read_groups(saved, optimizer.param_groups, optimizer.defaults)
        for index, (group, theirs) in enumerate(zip(groups, saved["param_groups"])):
            optimizer._adapt_group(_checkpoint.group_name(index), group, theirs, saved)
            optimizer._check_group(_checkpoint.group_name(index), group, ValueError)
        states = _checkpoint.read_states(saved, groups, optimizer._state_keys, optimizer._state_dtype)
        optimizer._adapt_states(saved, groups, states)
        _require_counts(optimizer, groups, states)
        masters = _stage_masters(optimizer, saved, groups)

        for param, old in optimizer.state.items():
            if isinstance(param, Tensor) and isinstance(old, dict):
                new = states.setdefault(param, {}) if optimizer._captured else states.get(param, {})
                _reuse_memory(old, new, masters, param, bool(optimizer._captured))
        replace_groups(optimizer, groups)
        optimizer.__setstate__({"state": defaultdict(dict, states), "param_groups": optimizer.param_groups})
        optimizer._masters.waiting.clear()
        optimizer._masters.take(list(masters.items()), optimizer.state)
        optimizer._after_load(saved)
    for hook in getattr(optimizer, "_optimizer_load_state_dict_post_hooks", {}).values():
        hook(optimizer)


def _require_counts(optimizer: FusedOptimizer, groups: Sequence[Group], states: Mapping[Any, State]) -> None:
    for index, group in enumerate(groups):
        is_needed = optimizer._counts_steps(group) and not optimizer._leaves_count_to_group(group)
        for position, param in enumerate(group["params"]) if is_needed else ():
            if param in states and COUNT_KEY not in states[param]:
                try:
                    count = float(optimizer._count_of_uncounted(group))
                except RuntimeError:
                    raise ValueError(
                        f"state_dict has no 'step' for parameter {position} of group {index}, "
                        "so this optimizer cannot tell how far it had got."
                    ) from None
                states[param][COUNT_KEY] = torch.tensor(count, dtype=torch.float32, device="cpu")


def _stage_masters(
    optimizer: FusedOptimizer, saved: Mapping[str, Any], groups: Sequence[Group]
) -> dict[Tensor, Tensor]:
    """Copies of the saved masters. One that the checkpoint lacks starts from its weight."""

    def live(param: Tensor) -> Tensor | None:
        return optimizer._masters.find(param, optimizer.state.get(param, {}))

    values = _checkpoint.read_masters(saved, groups, live)
    wanted = [param for group in groups for param in group["params"] if optimizer._wants_master(param, group)]
    return {
        param: new_master(param, values.get(param)) for param in wanted if param in values or live(param) is not None
    }


def _reuse_memory(old: State, new: State, masters: dict[Tensor, Tensor], param: Tensor, is_captured: bool) -> None:
    """Swap values between the `old` state and the `new` one, so that the latter gets the tensors that are in use.

    A state dict that was taken earlier shares `old`, and so keeps its values.
    """
    for key, held in old.items():
        staged = masters.get(param) if key == MASTER_KEY else new.get(key)
        if not isinstance(held, Tensor):
            continue
        if key != COUNT_KEY and isinstance(staged, Tensor) and _form(staged) == _form(held):
            before = held.clone()
            held.copy_(staged)
            old[key] = staged.copy_(before)
            if key == MASTER_KEY:
                masters[param] = held
            else:
                new[key] = held
        elif key == COUNT_KEY:
            old[key] = held.clone()
        if is_captured and staged is None:  # the checkpoint is from before this parameter's first step
            old[key], new[key] = held.clone(), held.zero_()


def _form(tensor: Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.device, specs_of([tensor])
