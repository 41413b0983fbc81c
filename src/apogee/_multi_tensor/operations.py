"""Each elementwise operation, for the three places where it can run: in a kernel, on the host, and in torch."""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, NamedTuple

import torch

from apogee._runtime.gpu import C_TYPES


class Operation(NamedTuple):
    name: str
    cuda: str  # an expression of the operands {0}, {1}, ...; job.cuh has the functions
    on_host: Callable[..., Any] | None  # on Python numbers; None leaves them to `in_torch`
    in_torch: Callable[..., Any]
    gives_bool: bool = False
    has_foreach: bool = False  # torch has had `_foreach_<name>` since 1.10
    is_exact: bool = False  # on scalars, float32 loses nothing by it that the result would keep


def _arithmetic(name: str, cuda: str, function: Callable[..., Any], is_exact: bool = False) -> Operation:
    return Operation(name, cuda, function, function, has_foreach=True, is_exact=is_exact)


def _predicate(name: str, cuda: str, function: Callable[..., Any]) -> Operation:
    return Operation(name, cuda, function, function, gives_bool=True, is_exact=True)


def _function(name: str, cuda: str = "") -> Operation:
    return Operation(name, cuda or name + "({0})", getattr(math, name), getattr(torch, name), has_foreach=True)


ADD = _arithmetic("add", "{0} + {1}", operator.add)
SUB = _arithmetic("sub", "{0} - {1}", operator.sub)
MUL = _arithmetic("mul", "{0} * {1}", operator.mul, is_exact=True)
DIV = _arithmetic("div", "quotient({0}, {1})", operator.truediv)
NEG = _arithmetic("neg", "-{0}", operator.neg, is_exact=True)
ABS = _arithmetic("abs", "fabs({0})", abs, is_exact=True)
POW = Operation("pow", "pow({0}, {1})", math.pow, torch.pow)
ATAN2 = Operation("atan2", "atan2({0}, {1})", math.atan2, torch.atan2)
SQRT = _function("sqrt", "root({0})")
EXP, EXPM1, LOG, LOG1P, TANH = map(_function, ("exp", "expm1", "log", "log1p", "tanh"))
SIGN = Operation("sign", "sign({0})", lambda x: float((x > 0) - (x < 0)), torch.sign)
MAXIMUM = Operation("maximum", "maximum({0}, {1})", lambda a, b: a if a > b or a != a else b, torch.maximum)
MINIMUM = Operation("minimum", "minimum({0}, {1})", lambda a, b: a if a < b or a != a else b, torch.minimum)
WHERE = Operation("where", "{0} ? {1} : {2}", lambda test, a, b: a if test else b, torch.where, is_exact=True)

LT = _predicate("lt", "{0} < {1}", operator.lt)
LE = _predicate("le", "{0} <= {1}", operator.le)
EQ = _predicate("eq", "{0} == {1}", operator.eq)
NE = _predicate("ne", "{0} != {1}", operator.ne)
AND = _predicate("and", "{0} && {1}", operator.and_)
OR = _predicate("or", "{0} || {1}", operator.or_)
NOT = Operation("not", "!{0}", operator.not_, torch.logical_not, gives_bool=True, is_exact=True)
IS_FINITE = Operation("isfinite", "is_finite({0})", math.isfinite, torch.isfinite, gives_bool=True, is_exact=True)

TAKE_NUMBERS = frozenset([ADD, SUB, MUL, DIV, LT, LE, EQ, NE, AND, OR])  # in torch; the rest want tensors only


def _rounding(dtype: torch.dtype) -> Operation:
    cuda = f"rounded<{C_TYPES[dtype]}>({{0}})"
    return Operation(f"as {dtype}", cuda, None, lambda values: values.to(dtype).to(values.dtype))


ROUNDED = {dtype: _rounding(dtype) for dtype in C_TYPES}


def on_host(operation: Operation, *operands: Any) -> Any:
    """The result as a kernel would give it: inf or NaN where Python raises."""
    try:
        if operation.on_host is not None:
            return operation.on_host(*operands)
    except (ZeroDivisionError, OverflowError, ValueError):
        pass
    return operation.in_torch(*(torch.tensor(each, dtype=torch.float64, device="cpu") for each in operands)).item()
