"""FusedNovoGrad."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import formulas, jobs
from apogee._multi_tensor.plan import Plan, Work
from apogee._multi_tensor.table import index_tensor
from apogee._multi_tensor.tracing import PerRow
from apogee._multi_tensor.update import Control, Counting, Update
from apogee._runtime.tensors import Scalar, compute_dtype, to_device
from apogee.optim._apex import ApexOptimizer, ExtensionFunction
from apogee.optim._counts import gather
from apogee.optim._groups import Group, Params, State, identical, refuse_amsgrad
from apogee.optim._kept_step import Bound, Cohort

NORM_KEY = "grad_norm"  # in each parameter's state: a view of its entry in the group's vectors
_VECTORS_KEY = "exp_avg_sq"
_NOT_STARTED = -1.0
_NOVOGRAD = Update(formulas.novograd, takes_step=True)


class FusedNovoGrad(ApexOptimizer):
    """NovoGrad, which torch lacks: momentum on gradients that are divided by one running norm for each tensor::

        n = sqrt(beta2 * n^2 + (1 - beta2) * |g|^2)
        m = beta1 * m + (1 - beta1) * g
        p = p - lr * ((m / (1 - beta1^t)) / (n / sqrt(1 - beta2^t) + eps) + weight_decay * p)

    `group["exp_avg_sq"]` holds the norms: a vector for the 16-bit parameters and one for the others, each with an
    entry for every parameter that has state, in the group's order. `FusedLAMB` describes the other arguments.

    Args:
        reg_inside_moment: divide by the norm and add the decay before the momentum.
        norm_type: 2, or 0 for a running mean of the largest magnitude.
        init_zero: start the norms at zero instead of at the first gradient's.

    Example:
        >>> weight = torch.tensor([1.0, 1.0], requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> FusedNovoGrad([weight], lr=0.1, bias_correction=False, grad_averaging=False).step()
        >>> weight.detach()
        tensor([0.9400, 1.0800])
    """

    _STATE_KEYS = ("exp_avg",)
    _MODES = ("moment_mode",)
    _MARK = "norm_type"

    moment_mode = 1
    multi_tensor_novograd = ExtensionFunction("multi_tensor_novograd")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad("FusedNovoGrad", amsgrad)
        self.moment_mode, self.set_grad_none = int(not reg_inside_moment), set_grad_none
        adam = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(adam, grad_averaging=grad_averaging, norm_type=norm_type, init_zero=init_zero))

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._norms: dict[int, _Norms] = {}  # by the id of the group

    def _default_state_dtype(self, weight: torch.dtype) -> torch.dtype:
        return weight

    def _tag(self, param: Tensor) -> int:
        return _slot_of(param)

    def _bind(self, may_skip: bool) -> Bound:
        for index, group in enumerate(self.param_groups):
            if group["norm_type"] not in (0, 2):
                raise RuntimeError(
                    f"FusedNovoGrad only support l2/inf norm now. param_groups[{index}]['norm_type'] is "
                    f"{group['norm_type']!r}; pass 2, or 0 for the largest magnitude."
                )
            known = self._norms.get(id(group))
            if known is None or not known.is_shown():  # vectors from elsewhere, as from a pickle of Apex's
                _deal_out(
                    index, group, self.state, RuntimeError, overrule=known is not None and known.is_held(self.state)
                )
        kept, bound = self._kept, super()._bind(may_skip)
        if kept is not self._kept or not all(
            each.is_shown() and each.is_held(self.state) for each in self._norms.values()
        ):
            self._kept, kept = None, self._kept  # so that a step which fails here starts over
            self._file_norms({id(param) for cohort, _ in bound for param in cohort.params})
            self._kept = kept
        return bound

    def _file_norms(self, stepping: set[int]) -> None:
        known, self._norms = self._norms, {}
        for group in self.param_groups:
            params = dict.fromkeys(group["params"])
            owners = [param for param in params if id(param) in stepping or NORM_KEY in self.state.get(param, ())]
            if owners or _VECTORS_KEY in group:
                self._norms[id(group)] = _Norms(group, owners, self.state, self._device_of(group), known.get(id(group)))

    def _prepare(self, cohort: Cohort, plan: Plan, lr: Any, control: Control, counting: Counting) -> Sequence[Work]:
        group, norms, largest = cohort.group, self._norms[id(cohort.group)], cohort.group["norm_type"] == 0
        vector = norms.vectors[_slot_of(cohort.params[0])]
        entries = list(map(norms.entry_of.__getitem__, map(id, cohort.params)))
        running, totals = to_device(vector, cohort.device), plan.prepare(jobs.measure, control.scale, largest)
        settings = self._moment_settings(group, self._setting(group, "moment_mode"))
        settings.update(lr=lr, grad_averaging=bool(group["grad_averaging"]), starts_at_zero=bool(group["init_zero"]))
        settings.update(largest=largest, flag=None, total=PerRow(totals.totals[0]))
        settings.update(running=PerRow(running, index_tensor(entries, cohort.device)))
        if control.limit is not None:
            raise ValueError("FusedNovoGrad divides each gradient by its own norm, and takes no max_grad_norm.")
        work = [totals, _NOVOGRAD._replace(extras=cohort.extras).prepare(plan, settings, control, counting)]
        return work if running is vector else [*work, functools.partial(_bring_back, vector, running, entries)]

    def _adapt_states(self, saved: Mapping[str, Any], groups: list[Group], states: dict[Any, State]) -> None:
        super()._adapt_states(saved, groups, states)
        for index, group in enumerate(groups):
            _deal_out(index, group, states, ValueError, overrule=False)

    def _after_load(self, saved: Mapping[str, Any]) -> None:
        super()._after_load(saved)
        self._file_norms(set())


def _slot_of(param: Tensor) -> int:
    return 0 if param.element_size() == 2 else 1


def _bring_back(vector: Tensor, copy: Tensor, entries: list[int]) -> None:
    index = index_tensor(entries, vector.device)
    vector.index_copy_(0, index, to_device(copy, vector.device).index_select(0, index))


class _Norms:
    """A group's two vectors, built from its parameters' states. They stay in place while the owners do."""

    def __init__(
        self, group: Group, owners: list[Tensor], states: dict[Any, State], device: torch.device, earlier: _Norms | None
    ) -> None:
        slots = [[param for param in owners if _slot_of(param) == slot] for slot in range(2)]
        self._group, self._owners = group, slots[0] + slots[1]
        self.entry_of = {id(param): entry for params in slots for entry, param in enumerate(params)}
        self.vectors = [
            gather(
                [states[p].get(NORM_KEY, _NOT_STARTED) for p in params], device, compute_dtype(p.dtype for p in params)
            )
            for params in slots
        ]
        forms = [(vector.shape, vector.dtype, vector.device) for vector in self.vectors]
        if earlier is not None and identical(earlier._owners, self._owners) and earlier._forms == forms:
            self.vectors = [held.copy_(new) for held, new in zip(earlier.vectors, self.vectors)]
        self._forms: list[Any] = forms
        self._views = [view for vector in self.vectors for view in vector.unbind()]
        for param, view in zip(self._owners, self._views):
            states[param][NORM_KEY] = view
        group[_VECTORS_KEY] = list(self.vectors)

    def is_shown(self) -> bool:
        return identical(self._group.get(_VECTORS_KEY, ()), self.vectors)

    def is_held(self, states: Mapping[Tensor, State]) -> bool:
        return identical([states.get(param, {}).get(NORM_KEY) for param in self._owners], self._views)


def _deal_out(index: int, group: Group, states: Mapping[Any, State], error: type[Exception], overrule: bool) -> None:
    """Give each parameter its entry of the group's vectors, which are for those with state, in order.

    Norms that stand in the states already are left alone, unless the vectors are to `overrule` them.
    """
    everyone = [param for param in dict.fromkeys(group["params"]) if states.get(param, {}).get("exp_avg") is not None]
    with_norms = [param for param in everyone if NORM_KEY in states[param]]
    if _VECTORS_KEY not in group or not everyone or (with_norms and not overrule):
        return
    everyone, sizes = with_norms or everyone, [len(vector) for vector in group[_VECTORS_KEY]]
    slots = [[param for param in everyone if _slot_of(param) == slot] for slot in range(2)]
    if sorted(sizes) == [0, len(everyone)]:  # all in one vector, whatever their dtypes are by now
        slots = [everyone if size else [] for size in sizes]
    if sizes != [len(slot) for slot in slots]:
        raise error(
            f"param_groups[{index}]['exp_avg_sq'] has {sizes} norms for 16-bit and wider parameters, "
            f"but {[len(slot) for slot in slots]} such parameters have state."
        )
    for params, vector in zip(slots, group[_VECTORS_KEY]):
        for param, norm in zip(params, vector):
            states[param][NORM_KEY] = norm
