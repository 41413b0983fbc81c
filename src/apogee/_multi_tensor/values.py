"""The stand-ins that a job computes with. Their operators and methods record what is done to them."""

from __future__ import annotations

import functools
import numbers
import operator
from typing import Any, Callable, NoReturn, Sequence

import torch

from apogee._multi_tensor import operations as ops
from apogee._multi_tensor.graph import Level, Node, Source
from apogee._multi_tensor.operations import Operation


class FormulaError(TypeError):
    """A formula does something that cannot be done element by element.

    Example:
        >>> class Centred(FormulaOptimizer):
        ...     @staticmethod
        ...     def update(param, grad, *, lr=0.1):
        ...         return param - lr * (grad - grad.mean())
        >>> Centred([torch.ones(2, requires_grad=True)])
        Traceback (most recent call last):
        FormulaError: ...
    """


class Graph:
    """The nodes of one trace. Equal expressions share a node."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}

    def node(
        self, kind: Operation | Source, operands: Sequence[Node], detail: Any, level: Level, is_bool: bool = False
    ) -> Node:
        key = (kind, tuple(operands), repr(detail) if kind is Source.LITERAL else detail)  # 0.0 is not -0.0 or False
        if key not in self._nodes:
            self._nodes[key] = Node(len(self._nodes), kind, operands, detail, level, is_bool)
        return self._nodes[key]

    def lift(self, value: Any) -> Node:
        if isinstance(value, Value):
            if value.graph is not self:
                raise FormulaError("a value was kept from an earlier call")
            return value.node
        if not isinstance(value, numbers.Real):
            raise FormulaError(f"it computes with a {type(value).__name__}, which is neither an argument nor a number")
        is_bool = isinstance(value, bool)
        return self.node(Source.LITERAL, (), value if is_bool else float(value), Level.HOST, is_bool)

    def number(self, value: Any) -> Node:
        node = self.lift(value)
        return self._apply(ops.WHERE, [node, self.lift(1.0), self.lift(0.0)]) if node.is_bool else node

    def truth(self, value: Any) -> Node:
        node = self.lift(value)
        return node if node.is_bool else self._apply(ops.NE, [node, self.lift(0.0)])

    def apply(self, operation: Operation, *operands: Any) -> Value:
        tests = len(operands) if operation in (ops.AND, ops.OR, ops.NOT) else int(operation is ops.WHERE)
        nodes = [*map(self.truth, operands[:tests]), *map(self.number, operands[tests:])]
        return Value(self, self._apply(operation, nodes))

    def _apply(self, operation: Operation, nodes: list[Node]) -> Node:
        return self.node(operation, nodes, None, max(node.level for node in nodes), operation.gives_bool)


def _method(operation: Operation, reverse: bool = False) -> Callable[..., Any]:
    count = operation.cuda.count("{")

    def method(self: Value, *others: Any) -> Value:
        if len(others) + 1 != count:
            raise FormulaError(f"{operation.name} takes {count} operand(s) here")
        return self.graph.apply(operation, *((*others, self) if reverse else (self, *others)))

    return method


def _refusal(reason: str) -> Callable[..., Any]:
    def refuse(self: Value, *args: Any) -> NoReturn:
        raise FormulaError(reason)

    return refuse


class Value:
    """Stands for each element of a tensor, or for a hyperparameter. It is spelled like a tensor."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node = graph, node

    __add__ = add = _method(ops.ADD)
    __sub__ = sub = _method(ops.SUB)
    __mul__ = mul = _method(ops.MUL)
    __truediv__ = div = _method(ops.DIV)
    __radd__, __rsub__, __rmul__ = (_method(each, reverse=True) for each in (ops.ADD, ops.SUB, ops.MUL))
    __rtruediv__, __rpow__ = _method(ops.DIV, reverse=True), _method(ops.POW, reverse=True)
    __neg__ = neg = _method(ops.NEG)
    __abs__ = abs = _method(ops.ABS)
    __lt__ = lt = _method(ops.LT)
    __le__ = le = _method(ops.LE)
    __gt__ = gt = _method(ops.LT, reverse=True)
    __ge__ = ge = _method(ops.LE, reverse=True)
    __eq__ = eq = _method(ops.EQ)
    __ne__ = ne = _method(ops.NE)
    __and__ = __rand__ = logical_and = _method(ops.AND)
    __or__ = __ror__ = logical_or = _method(ops.OR)
    __invert__ = logical_not = _method(ops.NOT)
    sqrt, sign, exp, expm1 = map(_method, (ops.SQRT, ops.SIGN, ops.EXP, ops.EXPM1))
    log, log1p, tanh, atan2 = map(_method, (ops.LOG, ops.LOG1P, ops.TANH, ops.ATAN2))
    maximum = clamp_min = _method(ops.MAXIMUM)
    minimum = clamp_max = _method(ops.MINIMUM)
    isfinite = _method(ops.IS_FINITE)

    __bool__ = _refusal("it branches on a tensor or a number, and only a bool can be branched on; use where()")
    __float__ = __int__ = __index__ = _refusal("it needs a Python number; write x ** 0.5 or x.exp(), not math's")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refusal("it picks elements, and a formula sees one at a time")
    __matmul__ = __rmatmul__ = _refusal("a matrix product is not elementwise")

    @property
    def is_elementwise(self) -> bool:
        return self.node.level is Level.ELEMENT

    def __pos__(self) -> Value:
        return self

    def __pow__(self, exponent: Any) -> Value:
        if isinstance(exponent, Value) or exponent not in (0.5, 1, 2, 3, 4, -0.5, -1):
            return self.graph.apply(ops.POW, self, exponent)
        if exponent < 0:
            return 1 / self**-exponent
        return self.sqrt() if exponent == 0.5 else functools.reduce(operator.mul, [self] * int(exponent))

    pow = __pow__

    def square(self) -> Value:
        return self * self

    def reciprocal(self) -> Value:
        return 1 / self

    def rsqrt(self) -> Value:
        return 1 / self.sqrt()

    def sigmoid(self) -> Value:
        return 1 / (1 + (-self).exp())

    def isnan(self) -> Value:
        return self != self

    def clamp(self, min: Any = None, max: Any = None) -> Value:
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    clip = clamp

    def where(self, condition: Any, other: Any) -> Value:
        return where(condition, self, other)

    def lerp(self, end: Any, weight: Any) -> Value:
        return self + weight * (end - self)

    def addcmul(self, first: Any, second: Any, *, value: Any = 1) -> Value:
        return self + value * (first * second)

    def addcdiv(self, first: Any, second: Any, *, value: Any = 1) -> Value:
        return self + value * (first / second)

    def rounded(self, dtype: torch.dtype) -> Value:
        """As it would come back from a tensor of `dtype`."""
        return self.graph.apply(ops.ROUNDED[dtype], self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        advice = "; return the new value instead of changing one in place" if name.endswith("_") else ""
        raise FormulaError(f"{name!r} is not one of the elementwise methods that a formula may use{advice}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Value:
        """`torch.sqrt(x)` is `x.sqrt()`."""
        if function is torch.where:
            return where(*args, **(kwargs or {}))
        if not (args and isinstance(args[0], Value)):
            raise FormulaError("it computes with a tensor that is not one of its arguments")
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))


def where(condition: Any, chosen: Any, other: Any) -> Any:
    if isinstance(condition, bool):
        return chosen if condition else other
    graph = next(each.graph for each in (condition, chosen, other) if isinstance(each, Value))
    return graph.apply(ops.WHERE, condition, chosen, other)
