"""Parameter groups: their types, their names in messages, and the checks of their settings."""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, Dict, Iterable, Optional, Sequence, Union

import torch
from torch import Tensor

from apogee._runtime.tensors import Scalar

Group = Dict[str, Any]
State = Dict[str, Any]
Params = Union[Iterable[Tensor], Iterable[Group]]
Closure = Optional[Callable[[], Any]]

COUNT_KEY, MASTER_KEY = "step", "master_param"  # in each parameter's state
_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "dampening", "step")


def run_closure(closure: Closure) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def parameter_name(group_index: int, position: int) -> str:
    return f"param_groups[{group_index}]['params'][{position}]"


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def has_none(values: Iterable[Any]) -> bool:
    return type(None) in set(map(type, values))  # `None in values` would call Tensor.__eq__


def is_number(value: Any) -> bool:
    return type(value) is float or (value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__"))


def check_hyperparameters(name: str, group: Group, error: type[Exception] = TypeError) -> None:
    for key in _NUMBERS:
        value = group.get(key, 0)
        if type(value) not in (float, int) and not is_number(value):
            raise error(f"{name}[{key!r}] is {value!r}; it takes a number, or a tensor of one element.")
    if "betas" not in group:
        return
    betas = group["betas"]
    if not (isinstance(betas, (tuple, list)) and len(betas) == 2 and all(map(is_number, betas))):
        raise error(f"{name}['betas'] is {betas!r}; it takes two numbers, or tensors of one element.")
    corrects = group.get("bias_correction", True)
    for beta in betas:
        if (type(beta) is float or not isinstance(beta, Tensor)) and not (
            0 <= beta < 1 or (beta == 1 and not corrects)
        ):
            raise ValueError(f"{name}['betas'] is {betas!r}; each beta must be at least 0 and below 1.")


def check_options(name: str, group: Group, error: type[Exception] = TypeError) -> None:
    """The settings that any of our optimizers takes in a group."""
    limit = group.get("max_grad_norm")
    if limit is not None and not is_number(limit):
        raise error(f"{name}['max_grad_norm'] is {limit!r}; it takes a number, a tensor of one element, or None.")
    clipping_limit(limit)
    checked_state_dtype(group.get("state_dtype"))


def clipping_limit(max_grad_norm: Scalar | None) -> Scalar | None:
    """The one-pass step's argument, checked. Zero or less meant "off" in early Apex, and does here."""
    if max_grad_norm is None or isinstance(max_grad_norm, Tensor):
        return max_grad_norm
    if math.isnan(max_grad_norm):
        raise ValueError("max_grad_norm is NaN. Pass math.inf for the one-pass step without clipping.")
    return float(max_grad_norm) if max_grad_norm > 0 else None


def checked_state_dtype(dtype: Any) -> torch.dtype | None:
    if dtype not in (None, torch.bfloat16, torch.float32):
        why = " Small moments would underflow in float16." if dtype is torch.float16 else ""
        raise ValueError(f"state_dtype must be torch.bfloat16, torch.float32 or None, not {dtype!r}.{why}")
    return dtype


def refuse_amsgrad(name: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} does not support the AMSGrad variant.")


def check_sgd(lr: Scalar, momentum: float, dampening: float, weight_decay: Scalar, nesterov: bool) -> None:
    require_not_negative({"learning rate": lr, "momentum value": momentum, "weight_decay value": weight_decay})
    if nesterov and (momentum <= 0 or dampening != 0):
        raise ValueError("Nesterov momentum requires a momentum above zero and no dampening.")


def require_not_negative(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if is_number(value) and not value >= 0:
            raise ValueError(f"Invalid {name}: {value}")
