"""Running a job once on stand-ins. A job is `job(rows, *arguments)`, and returns nothing.

| An argument that is          | reaches the job as                              |
|------------------------------|-------------------------------------------------|
| a number                     | a Value                                         |
| a tensor of one element      | a Value                                         |
| a Cell, PerRow or Summed     | an Input: a Value that can also be written      |
| anything else, such as a bool| itself. It is hashed, and each has its own trace |
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.graph import Action, Effect, InputKind, Level, Node, Program, Source
from apogee._multi_tensor.values import Graph, Value
from apogee._runtime.shards import is_dtensor
from apogee._runtime.tensors import is_on_host, to_device

Job = Any  # a hashable callable


class Cell(NamedTuple):
    """The first element of a tensor, which the host never reads."""

    values: Tensor


class PerRow(NamedTuple):
    """A contiguous vector with a value for each row: `values[row]`, or `values[index[row]]`."""

    values: Tensor
    index: Optional[Tensor] = None  # type: ignore[assignment]


class Summed(NamedTuple):
    """The sum of a contiguous vector. Only for a job without rows."""

    values: Tensor


class Arguments:
    """A call's arguments, brought to a device."""

    __slots__ = ("inputs", "kinds", "numbers")

    def __init__(self, given: Sequence[Any], device: torch.device, for_kernel: bool) -> None:
        self.numbers: list[float] = []
        self.inputs: list[tuple[Tensor, Tensor | None]] = []  # the values, and their index
        kinds: list[Hashable] = []
        for value in given:
            kind = type(value)
            if kind is float:
                self.numbers.append(value)
                kinds.append(float)
            elif kind is bool or value is None:
                kinds.append(value)
            else:
                kinds.append(self._take(value, device, for_kernel))
        self.kinds = tuple(kinds)

    def _take(self, value: Any, device: torch.device, for_kernel: bool) -> Hashable:
        if isinstance(value, Tensor):
            value = value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]
            if value.numel() != 1:
                raise RuntimeError(f"Expected a number or a tensor of one element, not shape {tuple(value.shape)}.")
            is_number = not (for_kernel and value.device == device) and is_on_host(value)
            value = value.detach() if is_number else Cell(value)
        if isinstance(value, (Cell, PerRow, Summed)):
            index = value.index if isinstance(value, PerRow) else None
            self.inputs.append((to_device(value.values, device), None if index is None else to_device(index, device)))
            return InputKind(value.values.dtype, type(value) is PerRow, index is not None, type(value) is Summed)
        if not hasattr(value, "__float__"):
            return value
        self.numbers.append(float(value))
        return float


class Input(Value):
    """One of the call's tensors. To be written, it must be on the rows' device."""

    def __init__(self, rows: Rows, position: int) -> None:
        super().__init__(rows.graph, rows.graph.node(Source.INPUT, (), position, Level.DEVICE))
        self.rows, self.position = rows, position

    def assign(self, value: Any) -> None:
        self.rows.effects.append(Effect(Action.ASSIGN, self.position, self.graph.number(value)))

    def set_unless_finite(self, value: Value) -> None:
        self.rows.effects.append(Effect(Action.CHECK, self.position, value.node))


class Column:
    """One list."""

    def __init__(self, rows: Rows, position: int, dtype: torch.dtype) -> None:
        self._rows, self._graph, self._position, self.dtype = rows, rows.graph, position, dtype

    def load(self) -> Value:
        return Value(self._graph, self._graph.node(Source.LOAD, (), self._position, Level.ELEMENT))

    def store(self, value: Any, noise: Node | None = None, draw: int = 0, seldom_changes: bool = False) -> None:
        """Round to nearest, or with `noise` into bfloat16 stochastically. Each result takes its own `draw`."""
        node, loaded = self._graph.number(value), self.load().node
        noise = noise if self.dtype is torch.bfloat16 else None
        if node is not loaded:
            effect = Effect(Action.STORE, self._position, node, noise, draw, loaded if seldom_changes else None)
            self._rows.effects.append(effect)

    def differs_from(self, value: Value) -> Value:
        """Of a column of fingerprints: whether the run of elements around each one is not what it remembers."""
        return Value(self._graph, self._graph.node(Source.DIFFERS, [value.node], self._position, Level.ELEMENT, True))

    def remember(self, value: Value) -> None:
        self._rows.effects.append(Effect(Action.REMEMBER, self._position, value.node))


class Rows:
    """What a job works on. It unpacks into its columns. All loads come before all stores."""

    def __init__(self, dtypes: Sequence[torch.dtype], real: torch.dtype, path: str) -> None:
        self.graph, self.real, self.path = Graph(), real, path
        self.effects: list[Effect] = []
        self.skip: Node | None = None
        self.largest = False
        self._columns = [Column(self, position, dtype) for position, dtype in enumerate(dtypes)]

    def __iter__(self) -> Iterator[Column]:
        return iter(self._columns)

    def skip_if(self, condition: Value | None) -> None:
        """Write nothing at all where this scalar is not zero."""
        if condition is not None:
            self.skip = self.graph.truth(condition)

    def noise(self, labels: Input, step: Value) -> Node:
        """Random bits that depend on the row's label, the step and the element's place in memory alone."""
        return self.graph.node(Source.NOISE, [step.node], labels.position, Level.ELEMENT)

    def total(self, value: Value, largest: bool = False) -> None:
        """Have the call return each row's sum of squares of `value`, or its largest magnitude."""
        self.largest = largest
        self.effects.append(Effect(Action.TOTAL, sum(each.action is Action.TOTAL for each in self.effects), value.node))

    def call_torch(self, function: Callable[..., None], changed: Sequence[Value], *others: Any) -> list[Value]:
        """On the portable path: what `function(*changed, *others, skip)` leaves in lists of tensors `changed`."""
        operands = list(map(self.graph.lift, (*changed, *others)))
        call = self.graph.node(Source.CALL, operands, (function, len(changed)), Level.ELEMENT)
        nodes = [self.graph.node(Source.RESULT, [call], index, Level.ELEMENT) for index in range(len(changed))]
        return [Value(self.graph, node) for node in nodes]


@functools.lru_cache(maxsize=1024)
def trace(
    job: Job, kinds: tuple[Hashable, ...], dtypes: tuple[torch.dtype, ...], real: torch.dtype, path: str
) -> Program:
    """`path` is "kernel", or the device type where torch's multi-tensor operators serve, or else "single"."""
    rows, numbers = Rows(dtypes, real, path), 0
    inputs: list[InputKind] = []
    arguments: list[Any] = []
    for kind in kinds:
        if kind is float:
            arguments.append(Value(rows.graph, rows.graph.node(Source.NUMBER, (), numbers, Level.HOST)))
            numbers += 1
        elif isinstance(kind, InputKind):
            arguments.append(Input(rows, len(inputs)))
            inputs.append(kind)
        else:
            arguments.append(kind)
    job(rows, *arguments)
    return Program(dtypes, real, inputs, rows.effects, rows.skip, rows.largest)
