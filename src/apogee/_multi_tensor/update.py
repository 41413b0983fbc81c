"""The one update driver: all that happens around an optimizer's formula.

Its lists are [gradient, weight or master, *state], and then those that `Update.extras` names.
"""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import bits, masters
from apogee._multi_tensor.jobs import cell, clipping_factor
from apogee._multi_tensor.plan import Call, Plan
from apogee._multi_tensor.tracing import Column, Input, PerRow, Rows
from apogee._multi_tensor.values import FormulaError, Value
from apogee._runtime.tensors import Scalar

COPY = "copy"  # receives the new weight
WATCHED = "watched"  # the model's weight, if that is not the copy
REMAINDER = "remainder"  # the int16 that makes a float32 master of a bfloat16 weight
FINGERPRINTS = "fingerprints"


class Control(NamedTuple):
    """What happens to the gradients on their way into an update."""

    scale: Scalar = 1.0
    skip: Optional[Tensor] = None  # nonzero: write nothing
    norm: Optional[Tensor] = None  # of all gradients times the scale
    limit: Optional[Scalar] = None  # what to clip that norm to
    write_back: bool = False  # store the unscaled gradients too
    maximize: bool = False


class Counting(NamedTuple):
    """The steps that were taken before this one."""

    count: Any = None  # a number, or a PerRow that the update advances
    labels: Optional[PerRow] = None  # with them, bfloat16 is stored with stochastic rounding
    counter: Optional[Scalar] = None  # for the random bits, if not the count


class Context(NamedTuple):
    """What one of our own formulas may know beside its values."""

    rows: Rows
    weight_dtype: torch.dtype
    state_dtypes: Sequence[torch.dtype]


class Update(NamedTuple):
    """A job that applies `formula(weight, gradient, *state, **hyperparameters)`, which returns (weight, *state).

    With `takes_step` it also gets `step`, and with `takes_context` a Context. If it returns None for the weight, it is
    only the first pass of a step.
    """

    formula: Any  # hashable
    takes_step: bool = False
    takes_context: bool = False
    extras: tuple[str, ...] = ()
    route: masters.Route = ()

    def prepare(self, plan: Plan, hyperparameters: Mapping[str, Any], control: Control, counting: Counting) -> Call:
        leaves: list[Any] = []
        names: list[Any] = []
        for name, value in hyperparameters.items():
            if type(value) in (tuple, list, torch.Size):
                names.append((name, len(value)))
                leaves += value
            else:
                names.append(name)
                leaves.append(value)
        scale, skip, norm, limit, *switches = control
        clipping = (None, None) if limit is None else (norm, limit)
        return plan.prepare(_Job(self, tuple(names)), scale, cell(skip), *clipping, *switches, *counting, *leaves)


def unflatten(names: Sequence[Any], leaves: Iterator[Any]) -> dict[str, Any]:
    named = [(each, None) if isinstance(each, str) else each for each in names]
    return {name: next(leaves) if size is None else tuple(next(leaves) for _ in range(size)) for name, size in named}


def checked_results(results: Any, states: int) -> Sequence[Any]:
    results = results if isinstance(results, (tuple, list)) else (results,)
    if len(results) != 1 + states:
        raise FormulaError(f"it returns {len(results)} value(s), and must return the parameter and {states} state(s)")
    return results


class _Job(NamedTuple):
    update: Update
    names: tuple[Any, ...]

    def __call__(
        self, rows: Rows, scale: Value, skip: Value | None, norm: Value | None, limit: Value | None, write_back: bool,
        maximize: bool, count: Any, labels: Input | None, counter: Any, *leaves: Any,
    ) -> None:  # fmt: skip
        update, (grads, weights, *rest) = self.update, rows
        states = rest[: len(rest) - len(update.extras)]
        extras = dict(zip(update.extras, rest[len(states) :]))
        rows.skip_if(skip)
        if write_back:
            grads.store(grads.load() * scale)
        if limit is not None:
            scale = scale * clipping_factor(norm, limit)
        keywords = unflatten(self.names, iter(leaves))
        if update.takes_step:
            keywords["step"] = count + 1
        if update.takes_context:
            keywords["context"] = Context(rows, weights.dtype, [state.dtype for state in states])
        operands = (self._load_weight(weights, extras), grads.load() * (-scale if maximize else scale))
        results = update.formula(*operands, *(state.load() for state in states), **keywords)
        weight, *new_states = checked_results(results, len(states))

        noise = None if labels is None else rows.noise(labels, (count if counter is None else counter) + 1)
        if weight is not None:
            weight = weight if isinstance(weight, Value) and weight.is_elementwise else _spread(weight, weights)
            self._store_weight(weight, weights, extras, noise)
            if isinstance(count, Input):
                count.assign(count + 1)
        for draw, (column, value) in enumerate(zip(states, new_states), 1):
            column.store(value, noise, draw)

    def _load_weight(self, weights: Column, extras: Mapping[str, Column]) -> Value:
        value = weights.load()
        if REMAINDER in extras:
            return value.graph.apply(bits.JOINED, value, extras[REMAINDER].load())
        if FINGERPRINTS in extras:
            return masters.current(
                weights, extras.get(WATCHED) or extras[COPY], extras[FINGERPRINTS], self.update.route
            )
        return value

    def _store_weight(self, value: Value, weights: Column, extras: Mapping[str, Column], noise: Any) -> None:
        if REMAINDER in extras:
            extras[COPY].store(value.graph.apply(bits.HIGH_HALF, value))
            extras[REMAINDER].store(value.graph.apply(bits.LOW_HALF, value))
            return
        weights.store(value, noise)
        held = value.rounded(weights.dtype)
        if COPY in extras:
            extras[COPY].store(held if FINGERPRINTS in extras else value)
        if FINGERPRINTS in extras:
            extras[FINGERPRINTS].remember(masters.shown(held, extras.get(WATCHED) or extras[COPY], self.update.route))


def _spread(scalar: Any, column: Column) -> Value:
    """`scalar` for each element."""
    loaded = column.load()
    return loaded.where(loaded < loaded, scalar)
