"""The order of torch's calls for a program, once it is known which of its scalars are 0 or 1.

Torch makes a pass over memory for each call, so this drops what such scalars make needless, joins a product with the
sum after it, and works in place where the old value is not needed again.
"""

from __future__ import annotations

import collections
import enum
from typing import Iterable, Mapping, NamedTuple

from apogee._multi_tensor import operations as ops
from apogee._multi_tensor.graph import Action, Effect, Level, Node, Program, Source


class Known(enum.Enum):
    ZERO = 0
    ONE = 1
    NUMBER = 2
    TENSOR = 3


class Step(NamedTuple):
    node: Node
    operands: tuple[Node, ...]
    alpha: Node | None = None  # a number that multiplies the second operand
    in_place: tuple[bool, ...] = ()  # for the first operands: whether the step may overwrite them
    frees: tuple[Node, ...] = ()


_NEUTRAL = {ops.MUL: Known.ONE, ops.DIV: Known.ONE, ops.ADD: Known.ZERO, ops.SUB: Known.ZERO}
_COMMUTATIVE = (ops.ADD, ops.MUL)


class Schedule:
    def __init__(self, program: Program, known: Mapping[Node, Known], may_edit: bool) -> None:
        """With `may_edit`, stores are certain, so a column can hold the steps on the way to its own new value."""
        self._program, self._known = program, known
        self._same: dict[Node, Node] = {}
        self._steps: dict[Node, Step] = {}
        for node in program.element:
            self._simplify(node)
        effects = [
            effect._replace(value=self._resolve(effect.value), before=None) for effect in program.element_effects
        ]
        self.effects = [effect for effect in effects if not _stores_own_load(effect)]
        roots = [node for effect in self.effects for node in effect.nodes()]
        self._join_products(self._uses(roots))
        uses = self._uses(roots)
        ways = {e.target: self._way_to(e.value, e.target, set()) for e in self.effects if e.action is Action.STORE}
        self.steps = self._allot([step for node, step in self._steps.items() if uses[node]], uses, ways, may_edit)
        self.needs_scratch = any(
            not all(step.in_place) or (step.node.kind is Source.LOAD and not self._is_column(step.node))
            for step in self.steps
        ) or any(effect.action is not Action.STORE for effect in self.effects)

    def _resolve(self, node: Node) -> Node:
        return self._same.get(node, node)

    def _simplify(self, node: Node) -> None:
        operands = tuple(map(self._resolve, node.operands))
        if node.kind in _COMMUTATIVE and operands[0].level < Level.ELEMENT:
            operands = operands[::-1]
        same = None
        if node.kind in _NEUTRAL and self._known.get(operands[1]) is _NEUTRAL[node.kind]:  # type: ignore[index]
            same = operands[0]
        elif node.kind is ops.WHERE and self._known.get(operands[0]) in (Known.ZERO, Known.ONE):
            same = operands[1] if self._known[operands[0]] is Known.ONE else operands[2]
        elif node.kind is ops.ROUNDED.get(self._program.real):
            same = operands[0]
        if same is not None and same.level is Level.ELEMENT:
            self._same[node] = same
        else:
            self._steps[node] = Step(node, operands)

    def _uses(self, roots: Iterable[Node]) -> collections.Counter[Node]:
        uses = collections.Counter(roots)
        for node, step in reversed(list(self._steps.items())):
            if uses[node]:
                uses.update(step.operands)
        return uses

    def _join_products(self, uses: Mapping[Node, int]) -> None:
        for node, (_, operands, *_) in self._steps.items():
            if node.kind in (ops.ADD, ops.SUB) and operands[1].kind is ops.MUL and operands[1] in self._steps:
                scaled, factor = self._steps[operands[1]].operands
                if operands[0] in self._steps and uses[operands[1]] == 1 and self._known.get(factor) is Known.NUMBER:
                    self._steps[node] = Step(node, (operands[0], scaled), factor)

    def _way_to(self, node: Node, column: int, way: set[Node]) -> set[Node]:
        """The steps that lead from a column's load to `node`, each through its first operand."""
        while node in self._steps and node.kind is not Source.LOAD:
            way.add(node)
            if node.kind is Source.RESULT:
                way.add(node.operands[0])
                node = self._steps[node.operands[0]].operands[node.detail]
            else:
                node = self._steps[node].operands[0]
        return way if node.kind is Source.LOAD and node.detail == column else set()

    def _is_column(self, load: Node) -> bool:
        """Whether a load gives the tensors themselves, with no copy in another dtype."""
        return self._program.dtypes[load.detail] is self._program.real

    def _allot(
        self, steps: list[Step], uses: collections.Counter[Node], ways: Mapping[int, set[Node]], may_edit: bool
    ) -> list[Step]:
        lives_in: dict[Node, int] = {}  # values that are in a column's own memory
        allotted: list[Step] = []
        for step in steps:
            node, is_call = step.node, step.node.kind is Source.CALL
            uses.subtract(step.operands)
            if node.kind is Source.LOAD and self._is_column(node):
                lives_in[node] = node.detail
            elif node.kind is Source.RESULT:
                call = next(each for each in allotted if each.node is node.operands[0])
                if call.in_place[node.detail] and call.operands[node.detail] in lives_in:
                    lives_in[node] = lives_in[call.operands[node.detail]]
            changed = node.detail[1] if is_call else 0 if node.kind in (Source.LOAD, Source.RESULT) else 1
            in_place = tuple(
                (is_call or getattr(node.kind, "has_foreach", False))
                and operand.level is Level.ELEMENT
                and not uses[operand]
                # A call is handed the skip flag, and honours it itself.
                and (operand not in lives_in or ((may_edit or is_call) and node in ways.get(lives_in[operand], ())))
                for operand in step.operands[:changed]
            )
            if not is_call and any(in_place) and step.operands[0] in lives_in:
                lives_in[node] = lives_in[step.operands[0]]
            frees = tuple({each for each in step.operands if each.level is Level.ELEMENT and not uses[each]})
            allotted.append(step._replace(in_place=in_place, frees=frees))
        return allotted


def _stores_own_load(effect: Effect) -> bool:
    return effect.action is Action.STORE and effect.value.kind is Source.LOAD and effect.value.detail == effect.target
