"""A parameter group's tensors as checked lists. Nothing here changes the optimizer."""

from __future__ import annotations

import operator
from typing import Any, Dict, Hashable, NamedTuple, Sequence

from torch import Tensor

from apogee.ops.plan import Plan

Group = Dict[str, Any]
State = Dict[str, Any]


class Members(NamedTuple):
    """Parallel lists with an entry for each of some parameters of a group."""

    positions: Sequence[int]  # in the group
    params: Sequence[Tensor]  # the keys of the optimizer's state
    grads: Sequence[Any]
    weights: Sequence[Tensor]  # what gets updated: the parameter or its master
    copies: Sequence[Any] = ()  # a tensor or None for each: where the new value goes as well
    states: Sequence[State] = ()
    first_state: Sequence[Tensor] = ()  # the states' tensors, by key
    second_state: Sequence[Tensor] = ()

    def take(self, rows: Sequence[int]) -> Members:
        return Members._make([column[row] for row in rows] if column else () for column in self)


class Cohort(NamedTuple):
    """The parameters of one group that one op call updates."""

    group_index: int
    group: Group
    members: Members
    tag: Any  # what sets them apart from the rest of the group
    plan: Plan


def parameter_name(group_index: int, position: int) -> str:
    return f"param_groups[{group_index}]['params'][{position}]"


def check_hyperparameters(name: str, group: Group, error: type[Exception] = TypeError) -> None:
    for key in ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "step"):
        entry = group.get(key, 0.0)
        if type(entry) is float:
            continue
        values = entry if key == "betas" and isinstance(entry, (tuple, list)) and len(entry) == 2 else [entry]
        if not all(x.numel() == 1 if isinstance(x, Tensor) else hasattr(x, "__float__") for x in values):
            raise error(f"{name}[{key!r}] is {entry!r}; it takes numbers, or tensors of one element.")


def has_none(values: Sequence[Any]) -> bool:
    return type(None) in set(map(type, values))  # `None in values` would call Tensor.__eq__


def state_columns(states: Sequence[State], keys: Sequence[str]) -> list[Sequence[Tensor]] | None:
    """The tensors for each key, or None if one is missing."""
    try:
        columns: list[Sequence[Tensor]] = [tuple(map(operator.itemgetter(key), states)) for key in keys]
    except KeyError:
        return None
    return None if has_none(columns[0]) else columns  # torch's SGD marks a missing buffer with None


def split(members: Members, tags: Sequence[Hashable] | None) -> list[tuple[Hashable, Members]]:
    """Divide `members` by their tags, and by whether they have copies."""
    if tags is None and not has_none(members.copies):
        return [(None, members)]
    count = len(members.params)
    rows: dict[tuple[Hashable, bool], list[int]] = {}
    for row, (tag, copy) in enumerate(zip(tags or [None] * count, members.copies or [None] * count)):
        rows.setdefault((tag, copy is None), []).append(row)
    parts = []
    for (tag, no_copies), chosen in rows.items():
        part = members if len(rows) == 1 else members.take(chosen)
        parts.append((tag, part._replace(copies=()) if no_copies else part))
    return parts


def plan_for(group_index: int, members: Members, state_keys: Sequence[str]) -> Plan:
    """The lists [grad, weight, *state, copy]."""
    columns = (members.grads, members.weights, members.first_state, members.second_state, members.copies)
    lists = [column for column in columns if column]

    def describe(column: int, row: int) -> str:
        weight = "the master weight of {}" if members.copies else "{}"
        roles = ["the gradient of {}", weight, *(f"state[{key!r}] of {{}}" for key in state_keys), "{}"]
        return roles[column].format(parameter_name(group_index, members.positions[row]))

    return Plan(lists, describe, written=range(1, len(lists)), sparse=[0])
