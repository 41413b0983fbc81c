"""Masters that take their weights' places in an optimizer's groups, as under O2 and FP16_Optimizer."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import masters
from apogee._multi_tensor.tracing import Job
from apogee._runtime.versions import mark_written
from apogee.amp import _methods
from apogee.optim._base import FusedOptimizer
from apogee.optim._groups import has_none


class StandIns:
    def __init__(self, *columns: Sequence[Tensor]) -> None:
        self.masters: list[Tensor] = []
        self.weights: list[Tensor] = []
        self.weight_of: dict[int, Tensor] = {}  # by the id of the master
        self._prints: dict[int, Tensor] = {}
        self._addresses: list[int] = []
        if columns:
            self._enter(*columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIns, (self.masters, self.weights, list(self._prints.values()))  # a copy's tensors have other ids

    def _enter(self, new: Sequence[Tensor], weights: Sequence[Tensor], prints: Sequence[Tensor]) -> None:
        self.weight_of.update(zip(map(id, new), weights))
        self._prints.update(zip(map(id, new), prints))
        self._arrange([*self.masters, *new])

    def _arrange(self, params: Sequence[Tensor]) -> None:
        self.masters = list({id(param): param for param in params if id(param) in self.weight_of}.values())
        self.weights = [self.weight_of[id(master)] for master in self.masters]
        self.weight_of = dict(zip(map(id, self.masters), self.weights))
        self._prints = {key: self._prints[key] for key in self.weight_of}

    def add(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """New masters for these weights."""
        new = [masters.new_master(weight).requires_grad_() for weight in weights]
        prints = list(map(masters.fingerprints_for, weights))
        masters.run(masters.prefer_masters, new, weights, prints)
        self._enter(new, weights, prints)
        return new

    def serve(self, optimizer: Any) -> None:
        """Keep the masters that are in the optimizer's groups, in that order. One of ours then writes the model too."""
        self._arrange([param for group in optimizer.param_groups for param in group["params"]])
        if isinstance(optimizer, FusedOptimizer):
            optimizer._stand_ins = self

    def fingerprints(self, master: Tensor) -> Tensor:
        return self._prints[id(master)]

    def _run(self, job: Job) -> None:
        prints, addresses = list(self._prints.values()), list(map(Tensor.data_ptr, self.weights))
        if addresses != self._addresses:
            masters.mirror_sharing(self.masters, self.weights, prints)
            self._addresses = addresses
        masters.run(job, self.masters, self.weights, prints)

    def reconcile(self) -> None:
        self._run(masters.reconcile)

    def absorb(self) -> None:
        self._run(masters.absorb)

    def prefer_masters(self) -> None:
        self._run(masters.prefer_masters)

    def overwrite_weights(self) -> None:
        self._run(masters.publish)
        mark_written(self.weights)

    @contextlib.contextmanager
    def stepping(self, optimizer: Any) -> Iterator[None]:
        """Around a step: it starts from what was written to the model, and the model gets its result."""
        is_alone = isinstance(optimizer, FusedOptimizer) and optimizer._stand_ins is self and _is_untouched(optimizer)
        if not is_alone:
            self.reconcile()
        try:
            yield
        finally:  # a closure can fail after the masters have moved
            reads_model = is_alone and optimizer._reads_model_gradients
            if not is_alone or has_none(each.grad for each in (self.weights if reads_model else self.masters)):
                self.reconcile()
                mark_written(self.weights)


def _is_untouched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step runs no code of the user's, which could read or write the masters."""
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    module = vars(sys.modules["torch.optim.optimizer"])
    hooks = [vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    hooks += [module.get(f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]
    is_ours = getattr(vars(owner)["step"], "__module__", "").startswith("apogee.")
    return is_ours and not any(hooks) and not _is_replaced(optimizer)


def _is_replaced(optimizer: Any) -> bool:
    """Whether the instance has a `step` of its own, other than amp's or a scheduler's counter."""
    step = vars(optimizer).get("step") if not hasattr(optimizer, "_amp_stash") else _methods.original(optimizer, "step")
    return step is not None and not getattr(step, "__module__", "").startswith("apogee.")
