"""Reading state dicts written by us, by Apex or by torch.optim. Nothing here changes the optimizer."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from apogee._runtime.shards import is_dtensor, replicated_like
from apogee.optim._groups import COUNT_KEY, MASTER_KEY, Group, State, is_number, parameter_name

MASTERS_KEY = "master_params"
SETTINGS_KEY = "settings"  # what Apex's classes keep outside their groups

# How the work is done is the loading optimizer's choice.
_OWN_KEYS = ("foreach", "fused", "capturable", "differentiable", "state_dtype", "master_weights")
# Each of these shows another kind of optimizer, unless the loading one has it too.
_TELLING_SETTINGS = ("grad_averaging", "norm_type", "momentum_decay", "centered", "nesterov", "etas", "rho", "lambd")
_TELLING_STATE = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "mu_product"),
    *("square_avg", "sum", "momentum_buffer"),
)
# Options of torch.optim that change the mathematics.
_OPTIONS = ("amsgrad", "lr_decay")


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
    return [_read_group(group_name(i), *pair, defaults) for i, pair in enumerate(zip(saved["param_groups"], groups))]


def group_name(index: int) -> str:
    return f"state_dict['param_groups'][{index}]"


def _read_group(name: str, theirs: Group, ours: Group, defaults: Mapping[str, Any]) -> Group:
    if len(theirs["params"]) != len(ours["params"]):
        raise ValueError(
            f"{name} doesn't match the size of the optimizer's group: "
            f"it has {len(theirs['params'])} parameters, not {len(ours['params'])}."
        )
    for key in _TELLING_SETTINGS:
        if key in theirs and key not in ours:
            raise ValueError(f"{name} has {key!r}, so it is another kind of optimizer's.")
    for option in _OPTIONS:
        if theirs.get(option) and option not in defaults:
            raise ValueError(f"{name} has {option}={theirs[option]}, which this optimizer cannot continue.")
    unused = (*_OPTIONS, "maximize", "initial_accumulator_value")
    dropped = {*_OWN_KEYS, *(key for key in unused if key not in ours and (key != "maximize" or not theirs.get(key)))}
    present = {key: ours[key] for key in ours if key in defaults or key in (*_OWN_KEYS, "param_names")}
    taken = {key: value for key, value in theirs.items() if key not in dropped}
    group = {**present, **copy.deepcopy(taken), "params": ours["params"]}
    return group


def read_states(
    saved: Mapping[str, Any],
    groups: Sequence[Group],
    keys_of: Callable[[Group], Sequence[str]],
    dtype_for: Callable[[Tensor, Group, torch.dtype], torch.dtype],
) -> dict[Any, State]:
    """Copies of the saved states, without masters, keyed by parameter. `dtype_for` also takes the saved dtype."""
    states, unclaimed = {}, dict(saved["state"])
    shared_count = unclaimed.pop(COUNT_KEY, None) if "format" in saved else None  # DistributedFusedAdam's
    for index, (theirs, group) in enumerate(zip(saved["param_groups"], groups)):
        keys = keys_of(group)
        for position, (key, param) in enumerate(zip(theirs["params"], group["params"])):
            state = {k: v for k, v in unclaimed.pop(key, {}).items() if v is not None and k != MASTER_KEY}
            if shared_count is not None:
                state.pop("param", None)
                state[COUNT_KEY] = shared_count
            if not state or (keys and state.keys() == {COUNT_KEY}):
                continue
            name, owner = f"state_dict['state'][{key!r}]", parameter_name(index, position)
            for needed in keys:
                if needed not in state:
                    raise ValueError(f"{name}, for {owner}, has no {needed!r}. Is it another kind of optimizer's?")
                is_flat = getattr(state[needed], "shape", None) == (param.numel(),) != param.shape  # as some keep it
                model = param.detach().new_empty(param.numel()) if is_flat and not is_dtensor(param) else param
                value = _fitted(f"{name}[{needed!r}]", state[needed], owner, model)
                state[needed] = copy_like(model, value, dtype_for(param, group, value.dtype))
            for other in state.keys() - set(keys):
                state[other] = _read_other(f"{name}[{other!r}]", other, state[other], param, group)
            states[param] = state
    return {**unclaimed, **states}


def _read_other(name: str, key: str, value: Any, param: Tensor, group: Group) -> Any:
    # A buffer outlives a momentum that was set to zero, and so does AMSGrad's maximum.
    idle = {"momentum_buffer": "nesterov", "max_exp_avg_sq": "amsgrad"}.get(key, "") in group
    if key in _TELLING_STATE and not idle:
        raise ValueError(f"{name} is not state of this optimizer. Is it another kind of optimizer's?")
    if isinstance(value, Tensor) and value.device.type == "meta" != param.device.type:
        raise ValueError(f"{name} is on the meta device, so it has no values.")
    if key == COUNT_KEY:
        if not (is_number(value) and float(value) >= 0):
            raise ValueError(f"{name} is {value!r}, not a count.")
        return torch.tensor(float(value), dtype=torch.float32, device="cpu")
    return value.to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def copy_like(model: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    value = value.detach() if value.layout is torch.strided else value.to_dense()
    return torch.empty_like(model.detach(), dtype=dtype).copy_(value)


def read_masters(
    saved: Mapping[str, Any], groups: Sequence[Group], live: Callable[[Tensor], Any]
) -> dict[Tensor, Tensor]:
    """The saved masters by parameter, checked and not yet copied. `live` gives a parameter's present master."""
    masters = {}
    for index, (theirs, ours) in enumerate(zip(saved["param_groups"], groups)):
        listed = dict(enumerate(saved[MASTERS_KEY][index])) if index < len(saved.get(MASTERS_KEY, ())) else {}
        for position, (key, param) in enumerate(zip(theirs["params"], ours["params"])):
            name, master = f"state_dict[{MASTERS_KEY!r}][{index}][{position}]", listed.get(position)
            state = saved["state"].get(key, {})
            state_key = "param" if "format" in saved else MASTER_KEY  # the former is DistributedFusedAdam's
            # The list of a state dict that was never copied follows the optimizer through a load. Its states do not.
            if master is None or (master is live(param) and state_key in state):
                name, master = f"state_dict['state'][{key!r}][{state_key!r}]", state.get(state_key)
            if master is not None:
                masters[param] = _fitted(name, master, parameter_name(index, position), param)
    return masters


def require_shape(name: str, value: Any, owner: str, model: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is a {type(value).__name__}, not a tensor.")
    if value.device.type == "meta" != model.device.type:
        raise ValueError(f"{name} is on the meta device, so it has no values.")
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
