"""What amp keeps on an optimizer: which parameters it has, and their master weights."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import HALVES
from apogee.amp._stand_ins import StandIns
from apogee.optim._apex import ExtensionFunction
from apogee.optim._base import FusedOptimizer
from apogee.optim._groups import COUNT_KEY, MASTER_KEY
from apogee.optim.novograd import NORM_KEY


class AmpOptimizerState:
    """An empty holder of attributes, which some clients build and fill themselves."""


class Stash(AmpOptimizerState):
    """`optimizer._amp_stash`. The lists with Apex's names appear at set-up; "fp16" there means either 16-bit dtype."""

    multi_tensor_scale = ExtensionFunction("multi_tensor_scale")
    multi_tensor_l2norm = ExtensionFunction("multi_tensor_l2norm")

    def __init__(self, with_masters: bool, device: torch.device) -> None:
        self.lazy_init_called = False
        self.already_patched = False  # the next step is to be skipped
        self.params_have_scaled_gradients = False
        self.dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)

        self.with_masters = with_masters
        self.stand_ins = StandIns()
        self.direct_params: list[Tensor] = []  # those that the optimizer updates themselves
        self.set_aside: dict[int, Tensor] = {}  # earlier gradients during a backward, by the id of their parameter
        self.in_block = False
        self.pending: tuple[int, float] = (0, 1.0)  # the loss id and the scale of gradients that are still scaled
        self.delayed_with: Sequence[Any] = ()  # weak references to the optimizers of a delayed block, if several
        self.delay_is_implied = False  # by a backward whose gradients data parallelism did not reduce
        self.unscaled_before_reduction = False
        self.overflowed: Any = None  # the loss id and the scaler that caused the coming skip
        self._members: list[list[int]] | None = None
        self._frozen: list[Tensor] = []
        if with_masters:
            _with_masters.add(self)

    @property
    def masters(self) -> list[Tensor]:
        return self.stand_ins.masters

    @property
    def model_params(self) -> list[Tensor]:
        """Those that have masters."""
        return self.stand_ins.weights

    def adopt(self, optimizer: Any) -> None:
        """Follow the optimizer's groups, giving masters to the 16-bit parameters that are new or no longer frozen."""
        groups = [group["params"] for group in optimizer.param_groups]
        if [list(map(id, params)) for params in groups] == self._members and not any(
            p.requires_grad for p in self._frozen
        ):
            return
        if self.with_masters:
            self._give_masters(optimizer, groups)
        everything = {id(param): param for params in groups for param in params}
        self.direct_params = [param for key, param in everything.items() if key not in self.stand_ins.weight_of]
        self._frozen = [param for param in self.direct_params if self.with_masters and param.dtype in HALVES]
        self._members = [list(map(id, params)) for params in groups]
        self._publish(groups)

    def _give_masters(self, optimizer: Any, groups: Sequence[list[Tensor]]) -> None:
        new = {id(p): p for params in groups for p in params if p.dtype in HALVES and p.requires_grad}
        master_of = dict(zip(new, self.stand_ins.add(list(new.values()))))
        for params in groups:
            params[:] = [master_of.get(id(param), param) for param in params]
        for key, param in new.items():
            if param in optimizer.state:
                state = optimizer.state.pop(param)
                state.pop(MASTER_KEY, None)
                optimizer.state[master_of[key]] = recast_state(state, _chosen_dtype(optimizer) or torch.float32)
        self.stand_ins.serve(optimizer)

    def _publish(self, groups: Sequence[Sequence[Tensor]]) -> None:
        if not self.with_masters:
            self.all_fp16_params = [param for param in self.direct_params if param.dtype in HALVES]
            self.all_fp32_params = [param for param in self.direct_params if param.dtype not in HALVES]
            return
        model_of = self.stand_ins.weight_of
        self.fp32_from_fp16_groups = [[p for p in params if id(p) in model_of] for params in groups]
        self.fp16_groups = [[model_of[id(master)] for master in masters] for masters in self.fp32_from_fp16_groups]
        self.fp32_from_fp32_groups = [[p for p in ps if id(p) not in model_of and p.requires_grad] for ps in groups]
        self.all_fp16_params, self.all_fp32_from_fp16_params = self.model_params, self.masters
        self.all_fp32_from_fp32_params = [param for params in self.fp32_from_fp32_groups for param in params]

    def __getattr__(self, name: str) -> list[Tensor | None]:
        """`all_fp16_grad_stash` and its kin: the gradients set aside, aligned with the list of the same stem."""
        if name.endswith("_grad_stash"):
            return [self.set_aside.get(id(param)) for param in getattr(self, name.replace("grad_stash", "params"))]
        raise AttributeError(f"_amp_stash has no attribute {name!r}")

    def widen_frozen_state(self, optimizer: Any, loaded: dict[str, Any]) -> None:
        """Frozen parameters have no masters yet, so torch has rounded their state. Take it again from `loaded`."""
        frozen = set() if _chosen_dtype(optimizer) else set(map(id, self._frozen))
        for group, saved_group in zip(optimizer.param_groups, loaded.get("param_groups", ()) if frozen else ()):
            for param, index in zip(group["params"], saved_group["params"]):
                saved = loaded["state"].get(index, {}) if id(param) in frozen else {}
                for key, value in saved.items():
                    held = optimizer.state[param].get(key)
                    if isinstance(held, Tensor) and held.dtype in HALVES:
                        optimizer.state[param][key] = value.to(held.device, torch.float32, copy=True)


_with_masters: weakref.WeakSet[Stash] = weakref.WeakSet()


def refresh_all_masters() -> None:
    for stash in list(_with_masters):
        stash.stand_ins.absorb()


def fused_inside(optimizer: Any) -> FusedOptimizer | None:
    """The optimizer of ours that this is, or that it wraps as LARC does."""
    inner = getattr(optimizer, "optim", optimizer)
    return inner if isinstance(inner, FusedOptimizer) else None


def note_skipped_step(optimizer: Any) -> None:
    fused = fused_inside(optimizer)
    if fused is not None:
        fused.skipped_steps.add_(1)


def _chosen_dtype(optimizer: Any) -> torch.dtype | None:
    fused = fused_inside(optimizer)
    return None if fused is None else fused.state_dtype


def recast_state(state: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """One parameter's optimizer state, with its floating tensors in `dtype`. Counts, masters and norms keep theirs."""
    kept = (COUNT_KEY, MASTER_KEY, NORM_KEY)
    return {
        key: value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() and key not in kept else value
        for key, value in state.items()
    }
