"""The step loop, the state and the checkpoints of every fused optimizer."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from typing import Any, Callable, ClassVar, Hashable, Iterable, Mapping, Optional, Sequence, Union

import torch
from torch import Tensor

from apogee.ops.dispatch import to_device
from apogee.ops.plan import Plan
from apogee.ops.vector_norm import global_norm, home_device
from apogee.optim import _checkpoint
from apogee.optim._cohort import (
    Cohort,
    Group,
    Members,
    State,
    check_hyperparameters,
    has_none,
    parameter_name,
    plan_for,
    split,
    state_columns,
)
from apogee.optim._device_scalars import DeviceScalars
from apogee.optim._lean import dither_for
from apogee.optim._masters import MasterWeights
from apogee.optim._scaling import LossScaling
from apogee.optim._state_index import Reader, StateIndex
from apogee.runtime import versions
from apogee.runtime.rules import Dither, GradControl, MomentRule, Scalar
from apogee.runtime.tensors import FLOATS, compute_dtype

Params = Union[Iterable[Tensor], Iterable[Group]]
_GRAD = operator.attrgetter("grad")
Closure = Optional[Callable[[], Any]]


def run_closure(closure: Closure) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def refuse_amsgrad(name: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} does not support the AMSGrad variant.")


def clipping_limit(max_grad_norm: Scalar | None) -> Scalar | None:
    """The one-pass step's argument, checked. Zero or less meant "off" in early Apex, and does here."""
    if max_grad_norm is None or isinstance(max_grad_norm, Tensor):
        return max_grad_norm
    if math.isnan(max_grad_norm):
        raise ValueError("max_grad_norm is NaN. Pass math.inf for the one-pass step without clipping.")
    return float(max_grad_norm) if max_grad_norm > 0 else None


def _is_lent_zero(lr: Any) -> bool:
    """torch.distributed.checkpoint creates state by a step with this rate, and then puts our own tensor back."""
    return isinstance(lr, Tensor) and lr.device.type == "cpu" and bool(lr == 0)


class FusedOptimizer(torch.optim.Optimizer):
    """A step has two phases: gather and check all groups, then write. Subclasses supply `_update_cohort`."""

    _STATE_KEYS: ClassVar[tuple[str, ...]]
    _SETTINGS: ClassVar[tuple[str, ...]] = ()  # attributes that copies keep; Apex's pickles get the class's values
    _COUNTS_STEPS: ClassVar[bool] = True
    _SPARSE_ERROR: ClassVar[type[Exception] | None] = RuntimeError

    set_grad_none = True
    grad_norm: Tensor | None = None
    """The last step's gradient norm, unscaled and before clipping, if the step measured it."""

    _device_keys: tuple[str, ...] = ()  # the group entries that are tensors on the device
    _uses_masters = False
    _chosen_dtype: torch.dtype | None = None  # the caller's `state_dtype`
    _model_of: dict[int, Tensor] | None = None  # under amp the groups hold masters: their model weights, by id
    _always_measures = False
    _clipping_limit: Scalar | None = None
    _overflow_flag: Tensor | None = None

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self._device_scalars, self._master_weights, self._state_index = DeviceScalars(), MasterWeights(), StateIndex()
        super().__init__(params, defaults)

    # What subclasses supply

    def _update_cohort(self, cohort: Cohort, control: GradControl) -> None:
        raise NotImplementedError

    def _state_dtype(self, weight: Tensor) -> torch.dtype:
        """The dtype of new state, unless the caller chose one."""
        return compute_dtype([weight.dtype])

    def _wants_master(self, param: Tensor) -> bool:
        return self._uses_masters

    def _cohort_tags(self, index: int, members: Members, fresh: Mapping[Tensor, State]) -> Sequence[Hashable] | None:
        """A tag for each parameter, if they cannot all share one op call. `fresh` has the states that are new."""
        return None

    def _pending_scale(self) -> float:
        """What the gradients must be multiplied by, apart from a GradScaler's doing."""
        return 1.0

    def _adapt_loaded(self, groups: list[Group], states: dict[Any, State]) -> None:
        """Check and convert what is special about this optimizer's checkpoints, before they replace anything."""

    # The step

    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        """Update the parameters that have gradients. Returns what `closure` returns."""
        return self._fused_step(closure)

    @versions.eager_only
    def _fused_step(self, closure: Closure, scaler: Any = None) -> Any:
        loss = run_closure(closure)
        with torch.set_grad_enabled(False):
            if self._uses_masters:
                self._master_weights.align(self.param_groups, self._wants_master)
            fresh: dict[Tensor, State] = {}
            states_of = self._state_index.reader(self.state)
            cohorts = [c for i in range(len(self.param_groups)) for c in self._gather_cohorts(i, states_of, fresh)]
            self._check_capture(cohorts, bool(fresh))
            control = self._gradient_control(cohorts, scaler)
            for param, state in fresh.items():
                self.state[param].update(state)
            self._advance_groups(control.skip, bool(fresh))
            for cohort in cohorts:
                self._update_cohort(cohort, control)
                versions.mark_written(cohort.members.copies or cohort.members.weights)
            if self._uses_masters:
                self._master_weights.trust(self.param_groups)
                if fresh:
                    self._master_weights.file_in(self.state)
        return loss

    def _group_members(self, index: int) -> Members:
        params = self.param_groups[index]["params"]
        members = Members(range(len(params)), params, tuple(map(_GRAD, params)), params)
        if self._model_of:
            return members._replace(copies=list(map(self._model_of.get, map(id, params))))
        if not self._uses_masters:
            return members
        masters = self._master_weights.groups[index]["params"]
        if not has_none(masters):
            return members._replace(weights=masters, copies=params)
        weights = [param if master is None else master for param, master in zip(params, masters)]
        copies = [None if master is None else param for param, master in zip(params, masters)]
        return members._replace(weights=weights, copies=copies)

    def _gather_cohorts(self, index: int, states_of: Reader, fresh: dict[Tensor, State]) -> list[Cohort]:
        check_hyperparameters(f"param_groups[{index}]", self.param_groups[index])
        members = self._group_members(index)
        if has_none(members.grads):
            members = members.take([row for row, grad in enumerate(members.grads) if grad is not None])
        if not members.params:
            return []
        states = states_of(index, members.params)
        columns = state_columns(states, self._STATE_KEYS)
        if columns is None:
            states = [self._full_state(index, members, row, state, fresh) for row, state in enumerate(states)]
            columns = state_columns(states, self._STATE_KEYS)
        members = Members(*members[:5], states, *columns or ())
        cohorts = []
        for tag, part in split(members, self._cohort_tags(index, members, fresh)):
            plan = plan_for(index, part, self._STATE_KEYS)
            if plan.sparse_rows and self._SPARSE_ERROR is not None:
                owner = parameter_name(index, part.positions[plan.sparse_rows[0]])
                raise self._SPARSE_ERROR(f"{type(self).__name__} does not support sparse gradients, as {owner} has.")
            cohorts.append(Cohort(index, self.param_groups[index], part, tag, plan))
        return cohorts

    def _full_state(self, index: int, members: Members, row: int, state: State, fresh: dict[Tensor, State]) -> State:
        weight = members.weights[row]
        missing = [key for key in self._STATE_KEYS if state.get(key) is None]
        if not missing:
            return state
        if weight.dtype not in FLOATS:
            raise RuntimeError(
                f"{type(self).__name__} only supports float16, bfloat16, float32 and float64, "
                f"but {parameter_name(index, members.positions[row])} is {weight.dtype}."
            )
        dtype = self._chosen_dtype or self._state_dtype(weight)
        zeros = {key: torch.zeros_like(weight, dtype=dtype) for key in missing}
        return fresh.setdefault(members.params[row], {**state, **zeros})

    def _check_capture(self, cohorts: Sequence[Cohort], creates_state: bool) -> None:
        """A graph would replay the zeroing of new state, and would freeze a step count that lives on the host."""
        if not (cohorts and versions.is_capturing(home_device(cohorts[0].plan))):
            return
        name = type(self).__name__
        if creates_state:
            raise RuntimeError(f"{name} must take one step before its step is captured in a CUDA graph.")
        for cohort in cohorts:
            step = cohort.group.get("step")
            on_device = "step" in self._device_keys or (isinstance(step, Tensor) and step.is_cuda)
            corrects_bias = self._COUNTS_STEPS and cohort.group["bias_correction"]
            if (corrects_bias or self._is_lean) and not on_device:
                frozen = "bias correction" if corrects_bias else "random bits"
                raise RuntimeError(
                    f"This {name} counts steps on the host, so a CUDA graph would freeze its {frozen}. "
                    "Use FusedAdam(capturable=True) or FusedMixedPrecisionLamb, or make group['step'] a CUDA tensor."
                )

    def _gradient_control(self, cohorts: Sequence[Cohort], scaler: Any) -> GradControl:
        """Unscale, check and clip: all decided on the device, from at most one pass over the gradients."""
        scale: Scalar = self._pending_scale()
        if not getattr(self, "_step_supports_amp_scaling", False):
            if self._always_measures:
                self.grad_norm = self._measure_gradients(cohorts, math.inf, scale)[0]
            return GradControl(scale)
        scaling, limit = LossScaling(self, scaler), self._clipping_limit
        if scaling.inv_scale is not None:
            scale = scaling.inv_scale if scale == 1 else scaling.inv_scale * scale
        # GradScaler shares its finding over the mesh dimensions of the first gradient only, so ranks could disagree.
        recheck = scaling.found_inf is not None and any(cohort.plan.spread for cohort in cohorts)
        if scaling.needs_check or recheck or self._always_measures or limit is not None:
            self.grad_norm, factor, overflow = self._measure_gradients(
                cohorts, math.inf if limit is None else limit, scale
            )
            scaling.report(overflow)
            scale = scale if limit is None else factor
        if scaling.found_inf is not None:
            self._dummy_overflow_buf.copy_(scaling.found_inf, non_blocking=self._dummy_overflow_buf.is_cuda)
        return GradControl(scale, scaling.found_inf, write_back=limit is None and scaling.inv_scale is not None)

    def _measure_gradients(
        self, cohorts: Sequence[Cohort], limit: Scalar, scale: Scalar
    ) -> tuple[Tensor, Tensor, Tensor]:
        plan = Plan([[grad for cohort in cohorts for grad in cohort.plan.placed[0]]], sparse=[0])
        return global_norm(plan, home_device(plan) if cohorts else self._first_device(), limit, scale)

    def _advance_groups(self, skip: Tensor | None, creates_state: bool) -> None:
        counts = self._COUNTS_STEPS or self._is_lean
        applied = skip.logical_not().reshape(()) if skip is not None and counts else None
        for group in self.param_groups:
            if not group["params"]:
                continue
            if "lr" in self._device_keys and not (creates_state and _is_lent_zero(group["lr"])):
                self._device_scalars.place(group, "lr", adopt=True)
            if not counts:
                continue
            if applied is None and "step" not in self._device_keys and not isinstance(group.get("step"), Tensor):
                group["step"] = group.get("step", 0) + 1
            else:
                step = self._device_scalars.place(group, "step")
                step.add_(1 if applied is None else to_device(applied, step.device))

    def _moment_rule(self, group: Group, decoupled: bool, grad_averaging: bool = True) -> MomentRule:
        beta1, beta2 = group["betas"]
        switches = (bool(group["bias_correction"]), decoupled, bool(grad_averaging))
        return MomentRule(group["lr"], beta1, beta2, group["eps"], group["weight_decay"], group["step"], *switches)

    @property
    def _is_lean(self) -> bool:
        return self._chosen_dtype is torch.bfloat16

    def _dither(self, cohort: Cohort) -> Dither | None:
        return dither_for(cohort) if self._is_lean else None

    # The rest of torch's interface, and Apex's

    def _first_device(self) -> torch.device:
        return next((group["params"][0].device for group in self.param_groups if group["params"]), torch.device("cpu"))

    @property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses to give to `amp_C`. It follows the parameters, which may move after construction."""
        device = self._first_device()
        if self._overflow_flag is None or self._overflow_flag.device != device:
            self._overflow_flag = torch.zeros(1, dtype=torch.int32, device=device)
        return self._overflow_flag

    @_dummy_overflow_buf.setter
    def _dummy_overflow_buf(self, flag: Tensor) -> None:
        self._overflow_flag = flag

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._device_scalars.keep_only(self.param_groups)
        self._place_scalars(self.param_groups[-1])

    def _place_scalars(self, group: Group, adopt: bool = False) -> None:
        for key in self._device_keys:
            if key in group and group["params"]:
                self._device_scalars.place(group, key, adopt)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Without an argument: drop the gradients if `set_grad_none` is on, else do what torch does by default."""
        if set_to_none is None and not self.set_grad_none:
            super().zero_grad()
        else:
            super().zero_grad(set_to_none is None or set_to_none)

    def state_dict(self) -> dict[str, Any]:
        if not (self._uses_masters and self._master_weights.groups):
            return super().state_dict()
        self._master_weights.align(self.param_groups, self._wants_master, refresh=False)
        filed = self._master_weights.file_in(self.state)
        saved = super().state_dict()
        if not filed:
            saved[_checkpoint.MASTERS_KEY] = [list(group["params"]) for group in self._master_weights.groups]
            _checkpoint.repeat_masters_in_states(saved)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, of Apex's or of the matching torch.optim class. A misfit changes nothing."""
        saved = dict(state_dict)
        for hook in getattr(self, "_optimizer_load_state_dict_pre_hooks", {}).values():
            result = hook(self, saved)
            saved = saved if result is None else result
        groups = _checkpoint.read_groups(saved, self.param_groups, self.defaults)
        states = _checkpoint.read_states(saved, groups, self._STATE_KEYS, self._loaded_state_dtype)
        masters = _checkpoint.read_masters(saved, groups)
        self._adapt_loaded(groups, states)
        _checkpoint.warn_of_dropped_masters(saved, groups, masters, self._wants_master)
        for group, loaded in zip(self.param_groups, groups):
            self._match_scalar_forms(group, loaded)
        for group, loaded in zip(self.param_groups, groups):
            self._place_scalars(group, adopt=True)  # its last chance to see a scheduler's `initial_lr`
            group.clear()  # in place: schedulers and wrappers may hold the dicts
            group.update(loaded)
        self.__setstate__({"state": defaultdict(dict, states), "param_groups": self.param_groups})
        if self._uses_masters:
            self._master_weights.align(self.param_groups, self._wants_master, refresh=False)
            self._master_weights.load(masters)
            self._master_weights.file_in(self.state)
        for hook in getattr(self, "_optimizer_load_state_dict_post_hooks", {}).values():
            hook(self)

    def _loaded_state_dtype(self, param: Tensor, saved: torch.dtype | None = None) -> torch.dtype:
        """Unless the caller chose a dtype, state is never narrowed to 16 bits, as torch would narrow it."""
        if self._chosen_dtype is not None:
            return self._chosen_dtype
        widest = compute_dtype([param.dtype])
        own = widest if self._wants_master(param) else self._state_dtype(param)
        dtype = torch.promote_types(saved or own, own)
        return dtype if compute_dtype([dtype]) is widest else widest

    def _match_scalar_forms(self, present: Group, loaded: Group) -> None:
        """Whether a rate or a count is a tensor is this optimizer's choice, not the checkpoint's."""
        for key, number in (("lr", float), ("step", int)):
            if key in loaded:
                value, held = number(loaded[key]), present.get(key)
                own_tensor = isinstance(held, Tensor) and key not in self._device_keys
                loaded[key] = torch.full_like(held, value) if own_tensor else value  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        own = ("set_grad_none", "grad_norm", "_step_supports_amp_scaling", "_device_keys", "_clipping_limit")
        kept = {name: vars(self)[name] for name in (*own, "_master_weights", *self._SETTINGS) if name in vars(self)}
        return {**super().__getstate__(), **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        had_differentiable = "differentiable" in state.get("defaults", getattr(self, "defaults", ()))
        super().__setstate__(state)
        if not had_differentiable:  # torch adds it, and it would become a key of later groups
            self.defaults.pop("differentiable", None)
        vars(self).setdefault("_device_scalars", DeviceScalars())
        vars(self).setdefault("_master_weights", MasterWeights())
        self._state_index = StateIndex()
        for group in self.param_groups:
            self._place_scalars(group)
