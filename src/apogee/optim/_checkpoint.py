"""State dicts written by us, by Apex or by torch.optim. Nothing here changes the optimizer."""

from __future__ import annotations

import copy
import warnings
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from apogee.optim._cohort import Group, State, check_hyperparameters, parameter_name
from apogee.runtime.shards import is_dtensor, replicated_like
from apogee.runtime.tensors import HALVES

MASTERS_KEY = "master_params"
MASTER_KEY = "master_param"  # in each parameter's saved state; with DTensors only there, and also in the live one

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
    dtype_for: Callable[[Tensor, torch.dtype], torch.dtype],
) -> dict[Any, State]:
    """Copies of the saved states, keyed by parameter. `dtype_for` takes a parameter and the saved dtype."""
    states, unclaimed = {}, dict(saved["state"])
    for index, (theirs, ours) in enumerate(zip(saved["param_groups"], groups)):
        for position, (key, param) in enumerate(zip(theirs["params"], ours["params"])):
            state = {k: v for k, v in unclaimed.pop(key, {}).items() if v is not None and k != MASTER_KEY}
            if "step" not in theirs:  # torch's count, which has moved to the group
                state.pop("step", None)
            if not state:
                continue
            name, owner = f"state_dict['state'][{key!r}]", parameter_name(index, position)
            for needed in keys:
                if needed not in state:
                    raise ValueError(f"{name}, for {owner}, has no {needed!r}. Is it another kind of optimizer's?")
                is_flat = state[needed].shape == (param.numel(),) != param.shape  # as some clients keep it
                model = param.detach().new_empty(param.numel()) if is_flat and not is_dtensor(param) else param
                state[needed] = _fitted(f"{name}[{needed!r}]", state[needed], owner, model)
                state[needed] = _copy_like(model, state[needed], dtype_for(param, state[needed].dtype))
            for other in state.keys() - set(keys):
                value = state[other]
                state[other] = value.to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
            states[param] = state
    return {**unclaimed, **states}


def _copy_like(model: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    value = value.detach() if value.layout is torch.strided else value.to_dense()
    return torch.empty_like(model.detach(), dtype=dtype).copy_(value)


def read_masters(saved: Mapping[str, Any], groups: Sequence[Group]) -> list[list[Tensor | None]]:
    """For each group and parameter, the saved master or None."""
    masters: list[list[Tensor | None]] = []
    for index, (theirs, ours) in enumerate(zip(saved["param_groups"], groups)):
        listed = dict(enumerate(saved[MASTERS_KEY][index])) if index < len(saved.get(MASTERS_KEY, ())) else {}
        masters.append([])
        for position, (key, param) in enumerate(zip(theirs["params"], ours["params"])):
            name, master = f"state_dict[{MASTERS_KEY!r}][{index}][{position}]", listed.get(position)
            if master is None:
                name, master = (
                    f"state_dict['state'][{key!r}][{MASTER_KEY!r}]",
                    saved["state"].get(key, {}).get(MASTER_KEY),
                )
            masters[-1].append(
                None if master is None else _fitted(name, master, parameter_name(index, position), param)
            )
    return masters


def repeat_masters_in_states(saved: dict[str, Any]) -> None:
    """torch.distributed.checkpoint keeps only the states and the groups. The live states stay as clients know them."""
    for group, masters in zip(saved["param_groups"], saved[MASTERS_KEY]):
        for key, master in zip(group["params"], masters):
            if master is not None and saved["state"].get(key):
                saved["state"][key] = {**saved["state"][key], MASTER_KEY: master}


def warn_of_dropped_masters(
    saved: Mapping[str, Any],
    groups: Sequence[Group],
    masters: Sequence[Sequence[Tensor | None]],
    wanted: Callable[[Tensor], bool],
) -> None:
    """Names in place of indices show torch.distributed.checkpoint, which unflattens only the keys of live states."""
    dropped = [
        key
        for theirs, ours, values in zip(saved["param_groups"], groups, masters)
        for key, param, master in zip(theirs["params"], ours["params"], values)
        if master is None and isinstance(key, str) and saved["state"].get(key)
        if param.dtype in HALVES and wanted(param)
    ]
    if dropped:
        warnings.warn(
            f"The checkpoint brings no master weights for {len(dropped)} parameters, such as {dropped[0]!r}, so these "
            "start from the 16-bit weights. With flatten_optimizer_state_dict, torch loads only those of DTensors.",
            stacklevel=3,
        )


def require_shape(name: str, value: Tensor, owner: str, model: Tensor) -> None:
    if value.shape != model.shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but {owner} has shape {tuple(model.shape)}.")


def _fitted(name: str, value: Any, owner: str, model: Any) -> Tensor:
    """`value`, ready to be copied into a tensor like `model`. A whole tensor gives a DTensor this rank's part."""
    require_shape(name, value, owner, model)
    if is_dtensor(value) and not (is_dtensor(model) and value.device_mesh == model.device_mesh):
        raise ValueError(
            f"{name} is a DTensor on {value.device_mesh}, but {owner} is not on that mesh. "
            "Load it through torch.distributed.checkpoint, or save its full_tensor()."
        )
    if not is_dtensor(model):
        return value
    sharded = value.detach() if is_dtensor(value) else replicated_like(value.detach(), model)
    return sharded if sharded.placements == model.placements else sharded.redistribute(placements=model.placements)
