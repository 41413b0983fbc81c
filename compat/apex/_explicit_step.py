"""Steps on the engine for the optimizers whose gradients and outputs are not their parameters' own."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, Callable, ClassVar, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.plan import Plan, Work
from apogee._multi_tensor.tracing import PerRow
from apogee._multi_tensor.update import COPY, FINGERPRINTS, Control, Counting, Update
from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import mark_written
from apogee.optim import _checkpoint
from apogee.optim._groups import COUNT_KEY, Group, State, check_hyperparameters
from apogee.optim._loading import replace_groups, run_hooks


class Row(NamedTuple):
    """What the update of one parameter reads and writes."""

    position: int  # in its group
    steps_taken: float
    tensors: Sequence[Tensor]  # gradient, weight, *state
    output: Tensor | None = None  # receives the new weight
    fingerprints: Tensor | None = None  # with them, what others wrote to the output replaces the weight


def prepare_update(
    update: Update, settings: Mapping[str, Any], control: Control, rows: Iterable[Row], group_index: int
) -> list[Work]:
    """Check one group's rows, and return the calls that update them."""
    alike: dict[int, list[Row]] = {}
    for row in rows:
        alike.setdefault((row.output is not None) + (row.fingerprints is not None), []).append(row)
    work: list[Work] = []
    for extra_count, chosen in alike.items():
        positions, counts, tensors, outputs, prints = zip(*chosen)
        lists = [*zip(*tensors), *[outputs][:extra_count]]
        describe = _describer(group_index, positions, len(tensors[0]))
        plan = Plan(lists, describe, written=range(1, len(lists)), fingerprints=prints if extra_count == 2 else ())
        count = counts[0] if len(set(counts)) == 1 else PerRow(torch.tensor(counts, dtype=torch.float64, device="cpu"))
        job = update._replace(extras=(COPY, FINGERPRINTS)[:extra_count])
        work.append(job.prepare(plan, settings, control, Counting(count)))
        work.append(functools.partial(mark_written, lists[1] + outputs if extra_count else lists[1]))
    return work


def _describer(group_index: int, positions: Sequence[int], depth: int) -> Callable[[int, int], str]:
    roles = ["the gradient of ", "", *["the state of "] * (depth - 2), "the output of "]
    return lambda column, row: f"{roles[column]}parameter {positions[row]} of group {group_index}"


def wide_zeros(param: Tensor) -> Tensor:
    return torch.zeros_like(param.detach(), dtype=compute_dtype([param.dtype]))


def read_checkpoint(
    optimizer: torch.optim.Optimizer, saved: Mapping[str, Any], keys: Sequence[str]
) -> tuple[list[Group], dict[Any, State]]:
    """Checked copies of the groups and states. Unlike torch's loader, this never narrows a state to 16 bits."""
    with torch.no_grad():
        groups = _checkpoint.read_groups(saved, optimizer.param_groups, optimizer.defaults)
        states = _checkpoint.read_states(saved, groups, lambda _: keys, lambda param, *_: compute_dtype([param.dtype]))
    for index, group in enumerate(groups):
        check_hyperparameters(_checkpoint.group_name(index), group, ValueError)
    for state in states.values():
        if COUNT_KEY in state:
            state[COUNT_KEY] = int(state[COUNT_KEY])
    return groups, states


def enter_checkpoint(optimizer: torch.optim.Optimizer, groups: Sequence[Group], states: Mapping[Any, State]) -> None:
    replace_groups(optimizer, groups)
    optimizer.state = defaultdict(dict, states)


class ExplicitOptimizer(torch.optim.Optimizer):
    """Its state is float32 at least, and its copies keep their settings."""

    _STATE_KEYS: ClassVar[tuple[str, ...]]
    _SETTINGS: ClassVar[tuple[str, ...]]

    def _state_of(self, param: Tensor) -> State:
        """The parameter's state, or a new one that the step enters once all checks have passed."""
        state = self.state.get(param, {})
        if state.get(self._STATE_KEYS[0]) is not None:
            return state
        return {**state, **{key: wide_zeros(param) for key in self._STATE_KEYS}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint of this class or of Apex's. A misfit changes nothing."""
        saved = run_hooks(self, "load_state_dict_pre", dict(state_dict))
        groups, states = read_checkpoint(self, saved, self._STATE_KEYS)
        self._adopt(saved, groups, states)
        for hook in getattr(self, "_optimizer_load_state_dict_post_hooks", {}).values():
            hook(self)

    def _adopt(self, saved: Mapping[str, Any], groups: list[Group], states: dict[Any, State]) -> None:
        enter_checkpoint(self, groups, states)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: vars(self)[name] for name in self._SETTINGS if name in vars(self)}}
