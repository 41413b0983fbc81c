"""Reading a state dict written by us, by Apex or by torch.optim. Nothing here changes the optimizer."""

from __future__ import annotations

import copy
import warnings
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from apogee.optim._cohort import Group, State, check_hyperparameters, parameter_name
from apogee.runtime.tensors import compute_dtype

MASTERS_KEY = "master_params"

# Options of torch.optim that change the mathematics in ways that ours do not offer.
_FOREIGN_OPTIONS = ("amsgrad", "maximize", "lr_decay")
_TORCH_ONLY_KEYS = (*_FOREIGN_OPTIONS, "foreach", "fused", "capturable", "differentiable", "initial_accumulator_value")


def read_groups(saved: Mapping[str, Any], groups: Sequence[Group], defaults: Mapping[str, Any]) -> list[Group]:
    """The saved groups over the present parameters. Keys that they lack keep their present values."""
    for key in ("state", "param_groups"):
        if key not in saved:
            raise ValueError(f"state_dict has no {key!r}, so it is not an optimizer's. Its keys: {list(saved)[:8]}.")
    if len(saved["param_groups"]) != len(groups):
        raise ValueError(
            f"state_dict has a different number of parameter groups ({len(saved['param_groups'])}) "
            f"than the optimizer ({len(groups)})."
        )
    loaded = []
    for index, (theirs, ours) in enumerate(zip(saved["param_groups"], groups)):
        name = f"state_dict['param_groups'][{index}]"
        if len(theirs["params"]) != len(ours["params"]):
            raise ValueError(
                f"{name} doesn't match the size of the optimizer's group: "
                f"it has {len(theirs['params'])} parameters, not {len(ours['params'])}."
            )
        for option in _FOREIGN_OPTIONS:
            if theirs.get(option):
                raise ValueError(f"{name} has {option}={theirs[option]}, which this optimizer cannot continue.")
        present = {key: value for key, value in ours.items() if key in defaults or key == "param_names"}
        group = {**present, **copy.deepcopy(dict(theirs)), "params": ours["params"]}
        if "foreach" in theirs:
            group = {key: value for key, value in group.items() if key not in _TORCH_ONLY_KEYS}
        check_hyperparameters(name, group, ValueError)
        _count_steps(name, group, theirs, saved["state"], defaults)
        loaded.append(group)
    return loaded


def _count_steps(
    name: str, group: Group, theirs: Group, states: Mapping[Any, State], defaults: Mapping[str, Any]
) -> None:
    """Torch counts steps for each parameter; we count for each group."""
    if "step" in theirs or "betas" not in defaults:
        return
    counts = {int(states[key]["step"]) for key in theirs["params"] if "step" in states.get(key, ())}
    if len(counts) > 1:
        warnings.warn(
            f"The parameters of {name} have taken between {min(counts)} and {max(counts)} steps. "
            f"This optimizer keeps one count for each group, and goes on from {max(counts)}.",
            stacklevel=4,
        )
    if counts or "step" in defaults:
        group["step"] = max(counts, default=0)


def read_states(
    saved: Mapping[str, Any],
    groups: Sequence[Group],
    keys: Sequence[str],
    dtype_for: Callable[[Tensor], torch.dtype],
) -> dict[Any, State]:
    """Copies of the saved states, keyed by parameter. Unlike torch, this never rounds float32 state to 16 bits."""
    states, unclaimed = {}, dict(saved["state"])
    for index, (theirs, ours) in enumerate(zip(saved["param_groups"], groups)):
        for position, (key, param) in enumerate(zip(theirs["params"], ours["params"])):
            state = {k: v for k, v in unclaimed.pop(key, {}).items() if v is not None}
            if "step" not in theirs:  # torch's count, which has moved to the group
                state.pop("step", None)
            if not state:
                continue
            name, owner = f"state_dict['state'][{key!r}]", parameter_name(index, position)
            for needed in keys:
                if needed not in state:
                    raise ValueError(f"{name}, for {owner}, has no {needed!r}. Is it another kind of optimizer's?")
                is_flat = state[needed].shape == (param.numel(),) != param.shape  # as some clients keep it
                model = param.detach().new_empty(param.numel()) if is_flat else param
                require_shape(f"{name}[{needed!r}]", state[needed], owner, model)
                widest = compute_dtype([param.dtype])
                dtype = torch.promote_types(state[needed].dtype, dtype_for(param))
                state[needed] = _copy_like(model, state[needed], dtype if compute_dtype([dtype]) is widest else None)
            for other in state.keys() - set(keys):
                value = state[other]
                state[other] = value.to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
            states[param] = state
    return {**unclaimed, **states}


def _copy_like(model: Tensor, value: Tensor, dtype: torch.dtype | None) -> Tensor:
    value = value.detach() if value.layout is torch.strided else value.to_dense()
    return torch.empty_like(model.detach(), dtype=dtype or compute_dtype([model.dtype])).copy_(value)


def check_masters(saved: Mapping[str, Any], groups: Sequence[Group]) -> None:
    for index, (masters, group) in enumerate(zip(saved.get(MASTERS_KEY, ()), groups)):
        for position, (master, param) in enumerate(zip(masters, group["params"])):
            if master is not None:
                name = f"state_dict[{MASTERS_KEY!r}][{index}][{position}]"
                require_shape(name, master, parameter_name(index, position), param)


def require_shape(name: str, value: Tensor, owner: str, model: Tensor) -> None:
    if value.shape != model.shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but {owner} has shape {tuple(model.shape)}.")
