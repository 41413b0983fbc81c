"""The step loop of every fused optimizer."""

from __future__ import annotations

from typing import Any, ClassVar, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan, Work, prepare_scalars
from apogee._multi_tensor.table import upload, upload_stream
from apogee._multi_tensor.tracing import Cell, Input, PerRow, Rows, Summed
from apogee._multi_tensor.update import Control, Counting, Update
from apogee._multi_tensor.values import Value
from apogee._runtime import versions
from apogee._runtime.streams import is_capturing, outside_capture
from apogee._runtime.tensors import HALVES, Scalar, compute_dtype
from apogee.optim import _groups, _loading
from apogee.optim._checkpoint import MASTERS_KEY
from apogee.optim._counts import CountBook
from apogee.optim._groups import Closure, Group, Params, State, run_closure
from apogee.optim._kept_step import Bound, Cohort, Form, KeptStep
from apogee.optim._master_keeping import Masters
from apogee.optim._rates import DeviceRates
from apogee.optim._scaling import LossScaling

_STEPS_A_LAUNCH = 64  # well within the 4 KB of a kernel's arguments


def _judge_norm(_: Rows, squares: Value, found_inf: Value | None, norm: Input, overflow: Input) -> None:
    norm.assign(squares.sqrt())
    overflow.assign(~squares.isfinite() | (False if found_inf is None else found_inf))


def _tally(_: Rows, skip: Value | None, skipped: Input | None, flag: Input | None, *steps: Input) -> None:
    was_skipped: Any = False if skip is None else skip != 0
    if skipped is not None:
        skipped.assign(skipped + was_skipped)
    if flag is not None:
        flag.assign(was_skipped)
    for step in steps:
        step.assign(step + 1 - was_skipped)


class FusedOptimizer(torch.optim.Optimizer):
    """A step checks all groups, prepares all its work, and only then writes. Subclasses supply `_rule`."""

    _STATE_KEYS: ClassVar[tuple[str, ...]] = ()
    _SETTINGS: ClassVar[tuple[str, ...]] = ()  # attributes that copies keep; Apex's pickles get the class's values
    _SPARSE_ERROR: ClassVar[type[Exception] | None] = RuntimeError
    _TAKES_COMPLEX: ClassVar[bool] = False
    _CAPTURE_CURE: ClassVar[str] = "Build it with capturable=True."

    master_weights = False
    state_dtype: torch.dtype | None = None
    capturable = False
    grad_norm: Tensor | None = None
    """The last step's gradient norm, unscaled and before clipping, if the step measured it."""

    _stand_ins: Any = None  # under amp the groups hold masters, whose model weights the step writes too
    _reads_model_gradients = False
    _always_measures = False
    _skipped: Tensor | None = None

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self._start_afresh()
        super().__init__(params, defaults)

    def _start_afresh(self) -> None:
        self._kept: KeptStep | None = None
        self._counts, self._masters, self._rates = CountBook(), Masters(), DeviceRates()
        self._captured: dict[int, Any] = {}  # all that a graph writes: freed, it would be another tensor's memory

    def _take_options(self, max_grad_norm: Scalar | None, master_weights: bool, state_dtype: Any) -> dict[str, Any]:
        """The arguments that we add to torch's and Apex's. Returns the entries for `defaults`."""
        self.master_weights, self.state_dtype = master_weights, _groups.checked_state_dtype(state_dtype)
        limit = _groups.clipping_limit(max_grad_norm)
        return {} if limit is None else {"max_grad_norm": limit}

    # What subclasses supply

    def _rule(self, group: Group) -> tuple[Update, dict[str, Any]]:
        """The formula, and its hyperparameters but for `step`."""
        raise NotImplementedError

    def _prepare(self, cohort: Cohort, plan: Plan, lr: Any, control: Control, counting: Counting) -> Sequence[Work]:
        update, hyperparameters = self._rule(cohort.group)
        if "lr" in hyperparameters:
            hyperparameters["lr"] = lr
        update = update._replace(extras=cohort.extras) if cohort.extras else update
        return [update.prepare(plan, hyperparameters, control, counting)]

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return self._STATE_KEYS

    def _default_state_dtype(self, weight: torch.dtype) -> torch.dtype:
        """For a weight, or a master, of this dtype. As in torch, but never a format that loses small moments."""
        return torch.float32 if weight is torch.float16 else weight

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _counts_on_device(self, group: Group, may_skip: bool) -> bool:
        return may_skip

    def _count_of_newborn(self, group: Group) -> Any:
        return 0

    def _count_of_uncounted(self, group: Group) -> Any:
        """For state that someone filled in without a count."""
        raise RuntimeError(f"{type(self).__name__} cannot go on from a parameter's state that has no 'step'.")

    def _leaves_count_to_group(self, group: Group) -> bool:
        """Whether state that is loaded without a count gets one only in the next step.

        Megatron goes on to fill each key that it finds in the state, and its checkpoints have only Apex's.
        """
        return False

    def _uses_count(self, group: Group) -> bool:
        return self._rule(group)[0].takes_step

    def _dithers(self, cohort: Cohort) -> bool:
        return cohort.has_bfloat16

    def _tag(self, param: Tensor) -> Hashable:
        """Parameters with different tags cannot share a job."""
        return None

    def _limit(self, group: Group) -> Scalar | None:
        return _groups.clipping_limit(group.get("max_grad_norm"))

    def _maximizes(self, group: Group) -> bool:
        return bool(group.get("maximize"))

    def _follows_scaler(self) -> bool:
        return self.capturable or any(self._limit(group) is not None for group in self.param_groups)

    def _pending_scale(self) -> float:
        """What the gradients must be multiplied by, apart from a GradScaler's doing."""
        return 1.0

    def _check_group(self, name: str, group: Group, error: type[Exception] = TypeError) -> None:
        _groups.check_hyperparameters(name, group, error)
        _groups.check_options(name, group, error)

    def _try_group(self, group: Group) -> None:
        """Checks of a new group that are too slow for every step."""

    def _adapt_group(self, name: str, group: Group, theirs: Group, saved: Mapping[str, Any]) -> None:
        """Refuse a saved group that this class cannot go on from, or convert `group`, which is about to be loaded."""

    def _adapt_states(self, saved: Mapping[str, Any], groups: list[Group], states: dict[Any, State]) -> None:
        """The same for the states."""

    # Settings, which a group may override

    def _setting(self, group: Group, name: str) -> Any:
        return group[name] if name in group else getattr(self, name)

    def _wants_master(self, param: Tensor, group: Group) -> bool:
        return param.dtype in HALVES and bool(self._setting(group, "master_weights"))

    def _state_dtype(self, param: Tensor, group: Group, saved: torch.dtype | None = None) -> torch.dtype:
        """Unless the caller chose a dtype, `saved` state is never narrowed to 16 bits, as torch would narrow it."""
        chosen, widest = self._setting(group, "state_dtype"), compute_dtype([param.dtype])
        if chosen is not None and not param.is_complex():
            return chosen
        own = self._default_state_dtype(widest if self._wants_master(param, group) else param.dtype)
        dtype = torch.promote_types(saved or own, own)
        return dtype if compute_dtype([dtype]) is widest else widest

    def _form(self, group: Group, may_skip: bool) -> Form:
        settings = (self._setting(group, "state_dtype"), self._setting(group, "master_weights"))
        return Form(self._state_keys(group), *settings, self._counts_on_device(group, may_skip), self._stand_ins)

    @property
    def max_grad_norm(self) -> Scalar | None:
        """The limit that the step clips the gradients' norm to, or None. Assigning it changes that of every group."""
        return self.param_groups[0].get("max_grad_norm") if self.param_groups else self.defaults.get("max_grad_norm")

    @max_grad_norm.setter
    def max_grad_norm(self, limit: Scalar | None) -> None:
        _groups.check_options("optimizer", {"max_grad_norm": limit})
        # A subclass may assign this before it has groups, for a use of its own.
        for group in (self.defaults, *self.param_groups) if "param_groups" in vars(self) else ():
            group["max_grad_norm"] = limit

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped for an inf or NaN in the gradients, as a tensor on the parameters' device."""
        device = self._first_device()
        if self._skipped is None or self._skipped.device != device:
            with outside_capture(device), torch.inference_mode(False):
                known = self._skipped
                self._skipped = torch.zeros((), dtype=torch.int64, device=device) if known is None else known.to(device)
        return self._skipped

    def __getattr__(self, name: str) -> Any:
        if name == "_step_supports_amp_scaling" and self._follows_scaler():  # absent otherwise, as in Apex
            return True
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _first_device(self) -> torch.device:
        return next((group["params"][0].device for group in self.param_groups if group["params"]), torch.device("cpu"))

    # The step

    def step(self, closure: Closure = None, *, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """Update the parameters that have gradients. Returns what `closure` returns."""
        return self._fused_step(closure, grad_scaler)

    def _fused_step(self, closure: Closure, scaler: Any = None) -> Any:
        loss = run_closure(closure)
        self._update(scaler)
        return loss

    @versions.eager_only
    def _update(self, scaler: Any) -> None:
        with torch.set_grad_enabled(False):
            may_skip = self._may_skip()
            bound = self._bind(may_skip)
            capturing = bool(bound) and is_capturing(bound[0][0].device)
            if capturing:
                self._begin_capture(bound)
            control = self._gradient_control(bound, scaler, may_skip)
            counters = self._begin_groups(may_skip)
            work: list[Work] = []
            for counts in self._counts.of.values():
                counts.begin_step()
            for cohort, plan in bound:
                group = cohort.group
                lr = self._rates.place(group) if self.capturable and "lr" in group else group.get("lr")
                own = control._replace(limit=self._limit(group), maximize=self._maximizes(group))
                counting = self._counting(cohort, counters.get(id(group)), capturing)
                work += self._prepare(cohort, plan, lr, own, counting)
            work += self._prepare_tally(control.skip, [each for each in counters.values() if isinstance(each, Tensor)])
            for each in work:
                each()
            self._finish(bound, control)

    def _may_skip(self) -> bool:
        chosen = vars(self).get("_step_supports_amp_scaling")
        return self._follows_scaler() if chosen is None else chosen

    def _bind(self, may_skip: bool) -> Bound:
        forms = []
        for index, group in enumerate(self.param_groups):
            self._check_group(f"param_groups[{index}]", group)
            forms.append(self._form(group, may_skip))
        bound = None if self._kept is None else self._kept.replay(self, forms)
        if bound is None:
            self._kept = None
            self._forget_other_groups()
            self._kept = KeptStep(self, forms)
            bound, self._kept.first = self._kept.first, ()
        return bound

    def _forget_other_groups(self) -> None:
        self._rates.keep_only(self.param_groups)
        self._counts.keep_only(self._groups_in_use(counts.group for counts in self._counts.of.values()))

    def _groups_in_use(self, known: Iterable[Group]) -> list[Group]:
        """Also those that are only set aside, as DeepSpeed does to step one group at a time."""
        present = {id(param) for group in self.param_groups for param in group["params"]}
        apart = [group for group in known if present.isdisjoint(map(id, group["params"]))]
        return [*self.param_groups, *(group for group in apart if any(map(self.state.get, group["params"])))]

    def _begin_capture(self, bound: Bound) -> None:
        for cohort, plan in bound:
            counts = self._counts.of.get(id(cohort.group))
            uses_count = self._uses_count(cohort.group)
            if counts is not None and not counts.on_device and (uses_count or self._dithers(cohort)):
                frozen = "bias correction" if uses_count else "random bits"
                raise RuntimeError(
                    f"This {type(self).__name__} counts steps on the host, so a CUDA graph would freeze its {frozen}. "
                    + self._CAPTURE_CURE
                )
            written = [tensor for column in plan.shards[1:] for tensor in column]
            self._captured.update({tensor.data_ptr(): tensor.detach() for tensor in written})
            self._captured[id(counts)] = counts

    def _gradient_control(self, bound: Bound, scaler: Any, may_skip: bool) -> Control:
        """Unscale, check and clip: all decided on the device, from at most one pass over the gradients."""
        scale: Scalar = self._pending_scale()
        if not may_skip:
            return Control(scale, norm=self._measure(bound, scale, None)[0] if self._always_measures else None)
        scaling = LossScaling(self, scaler)
        if scaling.scale is not None:
            scale = scaling.scale.reciprocal() if scale == 1 else scale / scaling.scale
        clips = any(self._limit(group) is not None for group in self.param_groups)
        # GradScaler shares its finding over the mesh dimensions of the first gradient only, so ranks could disagree.
        recheck = scaling.found_inf is not None and any(plan.spread for _, plan in bound)
        norm = None
        if scaling.needs_check or recheck or self._always_measures or clips:
            norm, overflow = self._measure(bound, scale, scaling.found_inf)
            scaling.report(overflow)
        write_back = scaling.scale is not None and not (clips or self._always_measures)
        return Control(scale, scaling.found_inf, norm, write_back=write_back)

    def _measure(self, bound: Bound, scale: Scalar, found_inf: Tensor | None) -> tuple[Tensor, Tensor]:
        plan = bound[0][1] if len(bound) == 1 else Plan([[g for _, each in bound for g in each.placed[0]]], sparse=[0])
        squares = jobs.row_totals(plan, plan.home if bound else self._first_device(), scale)
        norm, overflow = squares.new_empty(()), squares.new_empty((), dtype=torch.float32)
        prepare_scalars(
            _judge_norm, squares.device, Summed(squares), jobs.cell(found_inf), Cell(norm), Cell(overflow)
        )()
        self.grad_norm = norm
        return norm, overflow

    def _begin_groups(self, may_skip: bool) -> dict[int, Any]:
        """By the group's id, its own count of steps, if this class keeps one. The tally advances those on a device."""
        return {}

    def _counting(self, cohort: Cohort, counter: Any, capturing: bool) -> Counting:
        counts, count, labels = self._counts.of.get(id(cohort.group)), None, None
        if counts is not None:
            if capturing and not counts.on_device:
                count = 0.0  # nothing depends on it
            else:
                count = counts.take(cohort.positions, cohort.is_whole_group, cohort.device)
        if self._dithers(cohort):
            labels = PerRow(upload(cohort.device, cohort.labels, upload_stream(cohort.device)))
        return Counting(count, labels, None if labels is None else counter)

    def _prepare_tally(self, skip: Tensor | None, steps: Sequence[Tensor]) -> list[Work]:
        work, by_device = [], {} if skip is None else {self._first_device(): []}  # type: ignore[var-annotated]
        for step in steps:
            by_device.setdefault(step.device, []).append(Cell(step))
        for device, cells in by_device.items():
            for first in range(0, max(len(cells), 1), _STEPS_A_LAUNCH):
                is_main = skip is not None and not work
                totals = (Cell(self.skipped_steps), jobs.cell(self._overflow_report(skip))) if is_main else (None, None)
                work.append(
                    prepare_scalars(_tally, device, jobs.cell(skip), *totals, *cells[first : first + _STEPS_A_LAUNCH])
                )
        return work

    def _overflow_report(self, skip: Tensor | None) -> Tensor | None:
        """A flag that is to receive `skip`."""
        return None

    def _finish(self, bound: Bound, control: Control) -> None:
        for counts in self._counts.of.values():
            counts.end_step()
        for cohort, plan in bound:
            versions.mark_written(cohort.copies or cohort.params)
            if control.write_back and plan.placed is not plan.lists:  # the update has unscaled copies of some
                left = [grad for grad, read in zip(plan.lists[0], plan.placed[0]) if read is not grad]
                Plan([left], written=[0], sparse=[0]).run(jobs.scale, control.scale)

    # The rest of torch's interface

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check_group(f"param_groups[{len(self.param_groups) - 1}]", group)
            self._try_group(group)
        except Exception:
            self.param_groups.pop()
            raise
        if self._setting(group, "master_weights"):
            self._masters.seed(group["params"])
        self._place_scalars(group)

    def _place_scalars(self, group: Group) -> None:
        if self.capturable and "lr" in group:
            self._rates.place(group)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if any(self._setting(group, "master_weights") for group in self.param_groups):
            saved[MASTERS_KEY] = [group["params"] for group in self._master_groups()]
        return saved

    def _master_groups(self) -> list[Group]:
        """One {'params': [...]} for each group, with a master or None for each parameter."""
        listed = []
        for group in self.param_groups:
            states = [self.state.get(param, {}) for param in group["params"]]
            wanted = [(p, state) for p, state in zip(group["params"], states) if self._wants_master(p, group)]
            self._masters.provide([(param, state) for param, state in wanted if param.requires_grad])
            found = {id(param): self._masters.find(param, state) for param, state in wanted}
            listed.append({"params": [found.get(id(param)) for param in group["params"]]})
        return listed

    def _set_master_groups(self, listed: Sequence[Group]) -> None:
        """Take a client's own lists of masters."""
        pairs = [
            (param, master)
            for group, given in zip(self.param_groups, listed)
            for param, master in zip(group["params"], given["params"])
            if master is not None and self._wants_master(param, group)
        ]
        self._masters.take(pairs, self.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on exactly from a checkpoint of this class, of Apex's or of torch's. A misfit changes nothing."""
        _loading.load(self, state_dict)

    def _after_load(self, saved: Mapping[str, Any]) -> None:
        may_skip = self._may_skip()
        for group in self.param_groups:
            self._place_scalars(group)
            if self._counts_steps(group):
                self._counts.enter(group, self.state, self._counts_on_device(group, may_skip), {})
        self._counts.replaced.clear()

    def __getstate__(self) -> dict[str, Any]:
        own = ("master_weights", "state_dtype", "capturable", "grad_norm", "_masters", "_skipped", *self._SETTINGS)
        return {**super().__getstate__(), **{name: vars(self)[name] for name in own if name in vars(self)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        had_differentiable = "differentiable" in state.get("defaults", getattr(self, "defaults", ()))
        if "_rates" not in vars(self):
            self._start_afresh()
        super().__setstate__(state)
        if not had_differentiable:  # torch adds it, and it would become a key of later groups
            self.defaults.pop("differentiable", None)
