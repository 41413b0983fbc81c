"""Adam on masters, with their low-precision copies and their running average, in one pass."""

from __future__ import annotations

import enum
from typing import Any, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from apex._explicit_step import ExplicitOptimizer, Row, prepare_update
from apogee._multi_tensor import formulas
from apogee._multi_tensor.update import Control, Update
from apogee._multi_tensor.values import Value
from apogee._runtime.tensors import Scalar
from apogee._runtime.versions import eager_only, mark_written
from apogee.optim._groups import Closure, Group, State, check_hyperparameters, run_closure

_MISSED = "missed_steps"  # in the state of a parameter that has lacked a gradient
_AVERAGED = "n_averaged"


@enum.unique
class AdamMathType(enum.Enum):
    ApexAdam = 0
    ApexAdamW = 1
    PyTorchAdam = 2


def _adam_and_average(
    param: Value, grad: Value, exp_avg: Value, exp_avg_sq: Value, average: Value, *, decay_rate: Value, is_first: bool,
    **adam: Any,
) -> Sequence[Value]:  # fmt: skip
    param, *moments = formulas.adam(param, grad, exp_avg, exp_avg_sq, **adam)
    return (param, *moments, param if is_first else average + (1 - decay_rate) * (param - average))


_UPDATE = Update(_adam_and_average, takes_step=True, takes_context=True)


def _check_lists(params: Sequence[Tensor], computed: Sequence[Tensor], averaged: Sequence[Tensor]) -> None:
    if not params or not len(params) == len(computed) == len(averaged):
        raise ValueError(
            "params, compute_params and swa_params must be equally long and not empty, "
            f"but have {len(params)}, {len(computed)} and {len(averaged)} tensors."
        )
    for position, row in enumerate(zip(params, computed, averaged)):
        if not all(isinstance(tensor, Tensor) and tensor.is_contiguous() for tensor in row):
            raise ValueError(f"Entry {position} of each list must be a contiguous tensor.")
        if len({tensor.shape for tensor in row}) > 1 or row[0].dtype != row[2].dtype:
            forms = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in row)
            raise ValueError(f"Entry {position} needs one shape, and one dtype in params and swa_params: {forms}.")


class FusedAdamSWA(ExplicitOptimizer):
    """Updates `params` with the gradients of `compute_params`, and then writes the other two lists:

        compute = p
        swa = swa + (1 - swa_decay_rate) * (p - swa)        (swa = p on the first step)

    `AdamMathType.ApexAdamW` decouples the weight decay; the other two modes add it to the gradient.
    """

    _STATE_KEYS = ("exp_avg", "exp_avg_sq")
    _SETTINGS = ("compute_param_groups", "swa_param_groups", "swa_decay_rate", "adam_math_mode", "set_grad_none")

    def __init__(
        self,
        params: Iterable[Tensor],
        compute_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_math_mode: AdamMathType = AdamMathType.PyTorchAdam,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        params, computed, averaged = list(params), list(compute_params), list(swa_params)
        _check_lists(params, computed, averaged)
        if not isinstance(adam_math_mode, AdamMathType):
            raise ValueError(f"adam_math_mode must be an AdamMathType, not {adam_math_mode!r}.")
        if amsgrad or capturable or master_weights:
            raise NotImplementedError("FusedAdamSWA has none of amsgrad, capturable and master_weights.")
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults)
        self.compute_param_groups: list[Group] = [{"params": computed}]
        self.swa_param_groups: list[Group] = [{"params": averaged, _AVERAGED: 0}]
        self.swa_decay_rate, self.adam_math_mode, self.set_grad_none = swa_decay_rate, adam_math_mode, set_grad_none

    @classmethod
    def from_optim(
        cls,
        adam_optimizer: torch.optim.Optimizer,
        fp32_params: Iterable[Tensor],
        bf16_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
    ) -> FusedAdamSWA:
        """Go on from a torch Adam or AdamW of one group, whose parameters are in the order of `fp32_params`."""
        if len(adam_optimizer.param_groups) != 1 or adam_optimizer.param_groups[0].get("maximize"):
            raise ValueError("from_optim takes an Adam that minimizes, with one group of parameters.")
        group, saved = adam_optimizer.param_groups[0], adam_optimizer.state_dict()
        counts = {int(state["step"]) for state in saved["state"].values() if state}
        if len(counts) > 1:
            raise ValueError(f"The parameters have taken different numbers of steps: {sorted(counts)}.")
        is_decoupled = isinstance(adam_optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")
        mode = AdamMathType.ApexAdamW if is_decoupled else AdamMathType.PyTorchAdam
        options = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "amsgrad")}
        optimizer = cls(fp32_params, bf16_params, swa_params, swa_decay_rate, adam_math_mode=mode, **options)
        optimizer.load_state_dict(saved)
        return optimizer

    def step(self, closure: Closure = None, grad_clip_scale: Scalar | None = None) -> Any:  # type: ignore[override]
        """The gradients are multiplied by `grad_clip_scale`. Returns what `closure` returns."""
        if len(self.param_groups) != 1:
            raise RuntimeError(f"FusedAdamSWA takes one group of parameters, not {len(self.param_groups)}.")
        loss = run_closure(closure)
        self._update(1.0 if grad_clip_scale is None else grad_clip_scale)
        return loss

    @eager_only
    def _update(self, scale: Scalar) -> None:
        group, averaging, computed = self.param_groups[0], self.swa_param_groups[0], self.compute_param_groups[0]
        check_hyperparameters("param_groups[0]", group)
        taken, states, rows = int(group.get("step", 0)), list(map(self._state_of, group["params"])), []
        listed = zip(group["params"], states, computed["params"], averaging["params"])
        for position, (param, state, copy, average) in enumerate(listed):
            if copy.grad is not None:
                tensors = (copy.grad, param, state["exp_avg"], state["exp_avg_sq"], average)
                rows.append(Row(position, max(taken - state.get(_MISSED, 0), 0), tensors, copy))
        settings = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
        settings.update(bias_correction=bool(group["bias_correction"]), decay_rate=self.swa_decay_rate)
        settings.update(decoupled=self.adam_math_mode is AdamMathType.ApexAdamW, is_first=averaging[_AVERAGED] == 0)
        with torch.no_grad():
            for work in prepare_update(_UPDATE, settings, Control(scale), rows, 0):
                work()
        mark_written([row.tensors[-1] for row in rows])
        for state, copy in zip(states, computed["params"]):
            if copy.grad is None:
                state[_MISSED] = state.get(_MISSED, 0) + 1
        self.state.update(zip(group["params"], states))
        group["step"], averaging[_AVERAGED] = taken + 1, averaging[_AVERAGED] + 1

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Of `compute_params` too."""
        drops = self.set_grad_none if set_to_none is None else set_to_none
        for param in (*self.param_groups[0]["params"], *self.compute_param_groups[0]["params"]):
            if param.grad is not None:
                param.grad = None if drops else param.grad.detach().zero_()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), _AVERAGED: self.swa_param_groups[0][_AVERAGED]}

    def _adopt(self, saved: Mapping[str, Any], groups: list[Group], states: dict[Any, State]) -> None:
        group, counts = groups[0], {param: state.pop("step") for param, state in states.items() if "step" in state}
        group.pop("decoupled_weight_decay", None)
        is_ours = "step" in group
        if counts:  # torch's Adam counts for each parameter
            group["step"] = max(counts.values())
            for param in group["params"]:
                if counts.get(param, 0) < group["step"]:
                    moments = states.get(param) or {key: torch.zeros_like(param) for key in self._STATE_KEYS}
                    states[param] = {**moments, _MISSED: group["step"] - counts.get(param, 0)}
        # Apex's checkpoints lack the count, but it has averaged at each of their steps.
        self.swa_param_groups[0][_AVERAGED] = saved.get(_AVERAGED, int(group["step"]) if is_ours else 0)
        super()._adopt(saved, groups, states)
