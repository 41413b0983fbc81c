"""The step of the optimizers that are handed lists of gradients and outputs."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from apex._explicit_step import ExplicitOptimizer, Row, prepare_update
from apogee._multi_tensor.plan import Work
from apogee._multi_tensor.update import Control, Update
from apogee._runtime.tensors import Scalar
from apogee._runtime.versions import eager_only
from apogee.optim._groups import Group, State, check_hyperparameters


class ListedOptimizer(ExplicitOptimizer):
    _fingerprints: Mapping[int, Tensor] = {}  # by the id of the master, while FP16_Optimizer calls `step`

    def _rule(
        self, group: Group, grads: Sequence[Tensor], scale: Scalar, norm: Scalar | None
    ) -> tuple[Update, dict[str, Any], Control]:
        raise NotImplementedError

    def _steps_taken(self, param: Tensor, state: State) -> float:
        raise NotImplementedError

    def _enter(self, param: Tensor, state: State, steps_taken: float) -> None:
        self.state[param] = state

    def _by_group(self, name: str, given: Any) -> list[list[Any]]:
        """A list of lists, or a flat list or generator, as one list for each group. None stands for an absent entry."""
        sizes = [len(group["params"]) for group in self.param_groups]
        if given is None:
            return [[None] * size for size in sizes]
        entries = list(given)
        is_flat = len(entries) == sum(sizes) and all(each is None or isinstance(each, Tensor) for each in entries)
        if is_flat:
            remaining = iter(entries)
            return [[next(remaining) for _ in range(size)] for size in sizes]
        if any(isinstance(each, Tensor) for each in entries):
            raise ValueError(f"{name} has {len(entries)} entries, but the groups have {sizes} parameters.")
        lists = [[None] * size if each is None else list(each) for each, size in zip(entries, sizes)]
        if len(entries) != len(sizes) or list(map(len, lists)) != sizes:
            raise ValueError(f"{name} must have a list for each group, of the lengths {sizes}.")
        return lists

    @eager_only
    def _update(self, grads: Any, outputs: Any, scale: Scalar, norms: Sequence[Scalar | None] | None) -> None:
        with torch.no_grad():
            self._prepare(grads, outputs, scale, norms, self._fingerprints)()

    def _prepare(
        self, grads: Any, outputs: Any, scale: Scalar, norms: Sequence[Scalar | None] | None,
        fingerprints: Mapping[int, Tensor],
    ) -> Work:  # fmt: skip
        """Check everything, and return the call that writes."""
        norms = [None] * len(self.param_groups) if norms is None else list(norms)
        if len(norms) != len(self.param_groups):
            raise ValueError(f"grad_norms has {len(norms)} entries for {len(self.param_groups)} groups.")
        listed = zip(self.param_groups, self._by_group("grads", grads), self._by_group("output_params", outputs), norms)
        work: list[Work] = []
        stepped = []
        for index, (group, group_grads, group_outputs, norm) in enumerate(listed):
            check_hyperparameters(f"param_groups[{index}]", group)
            rows = []
            for position, (param, grad, output) in enumerate(zip(group["params"], group_grads, group_outputs)):
                grad = param.grad if grad is None else grad
                if grad is not None:
                    state = self._state_of(param)
                    count, tensors = self._steps_taken(param, state), map(state.__getitem__, self._STATE_KEYS)
                    rows.append(Row(position, count, (grad, param, *tensors), output, fingerprints.get(id(param))))
                    stepped.append((param, state, count))
            work += prepare_update(*self._rule(group, [row.tensors[0] for row in rows], scale, norm), rows, index)

        def write() -> None:
            for each in work:
                each()
            for entry in stepped:
                self._enter(*entry)

        return write
