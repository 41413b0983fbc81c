"""What a step does, worked out once, and replayed while nothing that it depends on has changed."""

from __future__ import annotations

import ctypes
import gc
import operator
import weakref
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import masters
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.table import pack
from apogee._multi_tensor.update import COPY, FINGERPRINTS
from apogee._runtime.streams import is_capturing
from apogee._runtime.tensors import FLOATS
from apogee.optim._groups import COUNT_KEY, MASTER_KEY, Group, State, has_none, identical, parameter_name

if TYPE_CHECKING:
    from apogee.optim._base import FusedOptimizer

_GRAD = operator.attrgetter("grad")
# Large and odd, so that the labels of different groups and shards lie far apart in 32 bits.
_GROUP_STRIDE, _SHARD_STRIDE = 0x9E3779B1, 0x85EBCA6B


class Form(NamedTuple):
    """The settings of a group that decide which tensors its step works on."""

    keys: tuple[str, ...]  # of the state that has the parameter's shape
    state_dtype: torch.dtype | None
    masters: Any  # true if some parameters may want one
    counts_on_device: bool
    other: Any = None


class Member(NamedTuple):
    """A parameter that has a gradient."""

    position: int
    param: Tensor  # the key of its state
    source: Tensor  # whose `.grad` counts
    state: State  # a copy, with what is missing added
    copy: Tensor | None  # the model's weight, if a master is updated in its place
    prints: Tensor | None


def _identities(objects: tuple[Any, ...]) -> bytes:
    """Their ids, straight from the tuple's own array: forty times as fast as calling `id`."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, tuple.__itemsize__ * len(objects))


def _contents(states: Sequence[State]) -> tuple[Any, ...]:
    """The values of all these dicts, in one call where it can be."""
    if set(map(type, states)) <= {dict}:
        return tuple(gc.get_referents(*states))
    return tuple(value for state in states for value in state.values())


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    first, beyond = positions[0], positions[0] + len(positions)
    if list(positions) == list(range(first, beyond)):
        return operator.itemgetter(slice(first, beyond))
    return operator.itemgetter(*positions)


class Cohort:
    """The parameters of one group that one job updates. It holds none of their state, so that clients can free any."""

    def __init__(self, index: int, group: Group, keys: tuple[str, ...], members: Sequence[Member]) -> None:
        self.group_index, self.group, self.device = index, group, members[0].param.device
        self.positions, self.params, self.sources, _, copies, prints = zip(*members)
        self.is_whole_group = self.positions == tuple(range(len(group["params"])))
        has_master = copies[0] is not None
        self.copies, self.prints = (copies, prints) if has_master else ((), ())
        self.extras: tuple[str, ...] = (COPY, FINGERPRINTS) if has_master else ()
        self._own_masters = copies[0] is self.params[0]
        self.keys = (MASTER_KEY, *keys) if self._own_masters else keys
        self._is_complex = self.params[0].is_complex()
        self.is_counted = False
        self.own: Any = None  # for the optimizer's class to fill

    def lists(self, grads: Sequence[Tensor], columns: Sequence[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
        """[gradient, weight or master, *state, model's weight]."""
        lists = [
            grads,
            *(() if self._own_masters else [self.params]),
            *columns,
            *([self.copies] if self.copies else ()),
        ]
        return (
            [[torch.view_as_real(t.detach().resolve_conj()) for t in each] for each in lists]
            if self._is_complex
            else lists
        )

    def _describe(self, column: int, row: int) -> str:
        weight = "the master weight of {}" if self.copies else "{}"
        states = [f"state[{key!r}] of {{}}" for key in self.keys if key != MASTER_KEY]
        return ["the gradient of {}", weight, *states, "{}"][column].format(self.name(row))

    def name(self, row: int) -> str:
        return parameter_name(self.group_index, self.positions[row])

    def plan(self, states: Sequence[State]) -> Plan:
        lists = self.lists(tuple(map(_GRAD, self.sources)), [[state[key] for state in states] for key in self.keys])
        return Plan(lists, self._describe, written=range(1, len(lists)), sparse=[0], fingerprints=self.prints)

    def keep(self, plan: Plan, states: Sequence[State], on_death: Any) -> None:
        """Remember the plan's layout, and which tensors the states hold."""
        self._layout, self._addresses, self._is_sharded = plan.layout, plan.addresses[1:], plan.spread is not None
        # Ids can stand for the tensors, because the death of any ends this step.
        self._ids = {key: [id(state[key]) for state in states] for key in (*self.keys, *[COUNT_KEY] * self.is_counted)}
        self._references = [weakref.ref(state[key], on_death) for key in self.keys for state in states]
        self._steady = () if self._is_complex else range(1, len(plan.shards))
        self.has_bfloat16 = any(torch.bfloat16 in each.dtypes[1 : 2 + len(self.keys)] for each in plan.layout.sections)
        # A parameter's random bits depend only on what replicas and checkpoints agree on.
        shards = [0] * plan.count if plan.spread is None else plan.spread.shard_numbers
        first = self.group_index * _GROUP_STRIDE
        self.labels = pack(first + position + shard * _SHARD_STRIDE for position, shard in zip(self.positions, shards))

    def find_state(self, all_states: Mapping[Any, State], places: Mapping[int, int]) -> bool:
        """Whether the states still hold the same tensors. Notes their `places`, by id, among all states' contents."""
        states = [all_states.get(param, {}) for param in self.params]
        if any([id(state.get(key)) for state in states] != ids for key, ids in self._ids.items()):
            return False
        self._pickers = [_picker([places[each] for each in self._ids[key]]) for key in self.keys]
        return True

    def replan(self, all_states: Mapping[Any, State], contents: tuple[Any, ...]) -> Plan | None:
        """This step's plan, or None if more has changed than the gradients' addresses."""
        grads = tuple(map(_GRAD, self.sources))
        if (self._is_sharded or self._is_complex) and has_none(grads):
            return None
        if self._is_sharded:
            plan: Plan | None = self.plan([all_states[param] for param in self.params])
        else:
            lists = self.lists(grads, [pick(contents) for pick in self._pickers])
            plan = Plan.like(self._layout, lists, self.prints, self._steady)
        return plan if plan is not None and plan.addresses[1:] == self._addresses else None


Bound = Sequence["tuple[Cohort, Plan]"]


class KeptStep:
    """Building one checks everything, and only then enters new state."""

    def __init__(self, optimizer: FusedOptimizer, forms: Sequence[Form]) -> None:
        self._groups, self._forms = list(optimizer.param_groups), forms
        self._params = [tuple(group["params"]) for group in self._groups]
        self._idle: list[Tensor] = []  # without gradients
        self._deaths: list[Any] = []
        fresh: dict[Tensor, State] = {}
        members = [self._members(optimizer, index, form, fresh) for index, form in enumerate(forms)]
        with_masters = [each for group in members for each in group if each.copy is not None]
        masters.mirror_sharing(
            [each.state[MASTER_KEY] if each.copy is each.param else each.param for each in with_masters],
            [each.copy for each in with_masters],  # type: ignore[misc]
            [each.prints for each in with_masters],  # type: ignore[misc]
        )
        self.first: Bound = [
            pair for index, form in enumerate(forms) for pair in self._cohorts(optimizer, index, form, members[index])
        ]
        self._cohorts_kept = [cohort for cohort, _ in self.first]
        starts = [self._starts(optimizer, *each) for each in zip(self._groups, forms, members)]
        for group, form, group_members, group_starts in zip(self._groups, forms, members, starts):
            if group_starts is None:
                optimizer._counts.of.pop(id(group), None)
            else:  # first, so that moments never stand there with the count of earlier ones
                optimizer._counts.enter(group, optimizer.state, form.counts_on_device, group_starts)
            for member in group_members:
                if member.param in fresh:
                    state = optimizer.state[member.param]
                    state.update({key: value for key, value in member.state.items() if key != COUNT_KEY})
                    for key in filter(state.__contains__, (MASTER_KEY, COUNT_KEY)):  # Apex's keys come first
                        state[key] = state.pop(key)
                if member.copy is not member.param and MASTER_KEY in member.state:
                    optimizer.state[member.param].pop(MASTER_KEY, None)
        optimizer._masters.keep_only(self._groups, optimizer.state)
        self._seen: tuple[bytes, ...] = ()  # the ids in the state, when the cohorts last looked
        for cohort, plan in self.first:
            states = [optimizer.state.get(param, {}) for param in cohort.params]
            cohort.is_counted = id(cohort.group) in optimizer._counts.of
            cohort.keep(plan, states, self._deaths.append)

    def _members(self, optimizer: FusedOptimizer, index: int, form: Form, fresh: dict[Tensor, State]) -> list[Member]:
        group, stand_ins, members = self._groups[index], optimizer._stand_ins, []
        firsts: dict[int, int] = {}  # a parameter that is listed twice has one count
        for position, param in enumerate(group["params"]):
            model = None if stand_ins is None else stand_ins.weight_of.get(id(param))
            source = model if model is not None and optimizer._reads_model_gradients else param
            if source.grad is None:
                self._idle.append(source)
                continue
            if param.dtype not in FLOATS and not (param.is_complex() and optimizer._TAKES_COMPLEX):
                raise RuntimeError(
                    f"{type(optimizer).__name__} only supports float16, bfloat16, float32 and float64, "
                    f"but {parameter_name(index, position)} is {param.dtype}."
                )
            prints = None if stand_ins is None or model is None else stand_ins.fingerprints(param)
            state = fresh.get(param) or dict(optimizer.state.get(param, ()))
            members.append(Member(firsts.setdefault(id(param), position), param, source, state, model, prints))
        wanting = [
            row for row, each in enumerate(members) if form.masters and optimizer._wants_master(each.param, group)
        ]
        lacking = [each for each in members if any(each.state.get(key) is None for key in form.keys)]
        lacking += [members[row] for row in wanting if MASTER_KEY not in members[row].state]
        if lacking and is_capturing(lacking[0].param.device):  # the graph would replay the zeroing
            name = type(optimizer).__name__
            raise RuntimeError(f"{name} must take one step before its step is captured in a CUDA graph.")
        found = optimizer._masters.provide([(members[row].param, members[row].state) for row in wanting])
        for row, master in zip(wanting, found):
            member = members[row]
            members[row] = member._replace(copy=member.param, prints=optimizer._masters.fingerprints(member.param))
            if member.state.get(MASTER_KEY) is not master:
                fresh.setdefault(member.param, member.state)[MASTER_KEY] = master
        for member in lacking:
            state, dtype = fresh.setdefault(member.param, member.state), optimizer._state_dtype(member.param, group)
            missing = [key for key in form.keys if state.get(key) is None]
            state.update({key: torch.zeros_like(member.param.detach(), dtype=dtype) for key in missing})
        return [member._replace(state=fresh.get(member.param, member.state)) for member in members]

    @staticmethod
    def _starts(
        optimizer: FusedOptimizer, group: Group, form: Form, members: Sequence[Member]
    ) -> dict[int, Any] | None:
        """By position, the counts of the parameters that have none that holds; None if the group keeps no counts."""
        if not optimizer._counts_steps(group):
            return None
        starts = {}
        for position, param in enumerate(group["params"]) if "step" in group else ():  # before that count moves on
            idle = optimizer.state.get(param, {})
            if COUNT_KEY not in idle and any(idle.get(key) is not None for key in form.keys):
                starts[position] = optimizer._count_of_uncounted(group)
        for member in members:
            before = optimizer.state.get(member.param, {})
            has_moments, has_count = any(before.get(key) is not None for key in form.keys), COUNT_KEY in before
            if not has_moments and (form.keys or not has_count):
                starts[member.position] = optimizer._count_of_newborn(group)
            elif not has_count:
                starts[member.position] = optimizer._count_of_uncounted(group)
        return starts

    def _cohorts(self, optimizer: FusedOptimizer, index: int, form: Form, members: Sequence[Member]) -> Bound:
        def planned(chosen: Sequence[Member]) -> tuple[Cohort, Plan]:
            cohort = Cohort(index, self._groups[index], form.keys, chosen)
            return cohort, cohort.plan([member.state for member in chosen])

        alike: dict[Any, list[Member]] = {}
        for member in members:
            kind = (member.param.device, member.copy is None, member.param.is_complex(), optimizer._tag(member.param))
            alike.setdefault(kind, []).append(member)
        bound = []
        for chosen in alike.values():
            cohort, plan = planned(chosen)
            if plan.sparse_rows and optimizer._SPARSE_ERROR is not None:
                name, owner = type(optimizer).__name__, cohort.name(plan.sparse_rows[0])
                raise optimizer._SPARSE_ERROR(f"{name} does not support sparse gradients, as {owner} has.")
            # Parameters that share memory take their whole steps in turn, even if a step has several passes.
            waves: dict[int, list[Member]] = {}
            for row, member in enumerate(chosen):
                waves.setdefault(0 if plan.spread else plan.layout.sharing.waves.get(row, 0), []).append(member)
            bound += [(cohort, plan)] if len(waves) == 1 else [planned(waves[wave]) for wave in sorted(waves)]
        return bound

    def replay(self, optimizer: FusedOptimizer, forms: Sequence[Form]) -> Bound | None:
        """This step's plans, or None if the step must be worked out anew."""
        groups = optimizer.param_groups
        if self._deaths or forms != self._forms or not identical(groups, self._groups):
            return None
        for group, params in zip(groups, self._params):
            if _identities(tuple(group["params"])) != _identities(params):
                return None
        if self._idle and set(map(type, map(_GRAD, self._idle))) != {type(None)}:
            return None
        state, bound = optimizer.state, []
        states = tuple(state.values())
        contents = _contents(states)
        seen = tuple(map(_identities, (tuple(state), states, contents)))
        if seen != self._seen:
            places = dict(zip(map(id, contents), range(len(contents))))
            if not all(cohort.find_state(state, places) for cohort in self._cohorts_kept):
                return None
            self._seen = seen
        for cohort in self._cohorts_kept:
            plan = cohort.replan(state, contents)
            if plan is None:
                return None
            bound.append((cohort, plan))
        return bound
