"""What tracing a job leaves: nodes that compute, and effects that write."""

from __future__ import annotations

import enum
from typing import Any, Iterable, NamedTuple, Sequence

import torch

from apogee._multi_tensor.operations import Operation, on_host


class Level(enum.IntEnum):
    """How often a node is computed. Below ELEMENT, that is in double precision."""

    HOST = 0  # once, in Python
    DEVICE = 1  # once for each row, from tensors that the host does not read
    ELEMENT = 2


class Source(enum.Enum):
    """The nodes that are not an Operation. Their `detail` is given beside each."""

    LITERAL = "the number"
    NUMBER = "its position among the call's numbers"
    INPUT = "its position among the call's tensors"
    LOAD = "the column"
    NOISE = "the position of the labels among the call's tensors"
    DIFFERS = "the column of fingerprints"
    CALL = "a torch function that changes its first operands in place, and how many"
    RESULT = "which of a CALL's changed operands"


class Node:
    __slots__ = ("detail", "is_bool", "kind", "level", "number", "operands")

    def __init__(
        self, number: int, kind: Operation | Source, operands: Sequence[Node], detail: Any, level: Level, is_bool: bool
    ) -> None:
        self.number, self.kind, self.operands = number, kind, tuple(operands)
        self.detail, self.level, self.is_bool = detail, level, is_bool


class Action(enum.Enum):
    STORE = "write a column"
    REMEMBER = "write a column of fingerprints"
    TOTAL = "fold each row into one number"
    ASSIGN = "write one of the call's tensors"
    CHECK = "set one of the call's tensors to 1 if a value is inf or NaN"


class Effect(NamedTuple):
    action: Action
    target: int
    value: Node
    noise: Node | None = None  # with it, a store rounds stochastically
    draw: int = 0  # which of an element's random numbers it takes
    before: Node | None = None  # with it, a kernel leaves alone the memory that would not change

    def nodes(self) -> list[Node]:
        return [node for node in (self.value, self.noise, self.before) if node is not None]

    @property
    def on_elements(self) -> bool:
        return self.action is not Action.ASSIGN and (self.action is not Action.CHECK or self.value.level > Level.DEVICE)


class InputKind(NamedTuple):
    """All that a program knows about one of the call's tensors."""

    dtype: torch.dtype
    per_row: bool = False
    indexed: bool = False
    summed: bool = False


def reachable(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they need, in an order in which they can be computed."""
    found: dict[int, Node] = {}
    waiting = list(roots)
    for node in waiting:
        if node.number not in found:
            found[node.number] = node
            waiting += node.operands
    return [found[number] for number in sorted(found)]


class Program:
    """A traced job, for one choice of dtypes and of kinds of arguments."""

    def __init__(
        self,
        dtypes: tuple[torch.dtype, ...],
        real: torch.dtype,
        inputs: list[InputKind],
        effects: list[Effect],
        skip: Node | None,
        largest: bool,
    ) -> None:
        self.dtypes, self.real, self.inputs, self.skip, self.largest = dtypes, real, inputs, skip, largest
        self.element_effects = [effect for effect in effects if effect.on_elements]
        self.row_effects = [effect for effect in effects if not effect.on_elements]
        self.totals = sum(effect.action is Action.TOTAL for effect in effects)
        skips = [] if skip is None else [skip]
        self.nodes = reachable([*skips, *(node for effect in effects for node in effect.nodes())])
        self.host, self.device, self.element = ([n for n in self.nodes if n.level is level] for level in Level)
        self._given = [node for node in self.host if not isinstance(node.kind, Operation)]
        self._computed = [(node, node.kind) for node in self.host if isinstance(node.kind, Operation)]
        used = [*skips, *(operand for node in self.element for operand in node.operands)]
        used += [node for effect in self.element_effects for node in effect.nodes()]
        self.scalars = list(dict.fromkeys(node for node in used if node.level < Level.ELEMENT))  # that elements use

    def host_values(self, numbers: Sequence[float]) -> dict[Node, Any]:
        values = {node: numbers[node.detail] if node.kind is Source.NUMBER else node.detail for node in self._given}
        for node, operation in self._computed:
            values[node] = on_host(operation, *map(values.__getitem__, node.operands))
        return values
