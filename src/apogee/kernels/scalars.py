"""Arguments that come in several forms: scalars that may be tensors, optional vectors, and flags."""

from typing import Any, Tuple, Union

import triton
import triton.language as tl

from apogee.runtime.rules import PerTensor, Scalar


def with_stride(value: Union[Scalar, PerTensor]) -> Tuple[Any, int]:
    """The two kernel arguments for a value that may differ by row; read it with `row_scalar`."""
    return (value.values, 1) if isinstance(value, PerTensor) else (value, 0)


@triton.jit
def row_scalar(value, offset, FLOAT: tl.constexpr):
    if isinstance(value, tl.tensor):
        if value.dtype.is_ptr():
            number = tl.load(value + offset).to(FLOAT)
        else:
            number = value.to(FLOAT)
    else:
        number = tl.full((), value, FLOAT)
    return number


@triton.jit
def scalar(value, FLOAT: tl.constexpr):
    return row_scalar(value, 0, FLOAT)


@triton.jit
def load_parameter(parameter_ptr, columns, ABSENT: tl.constexpr, WIDTH: tl.constexpr, FLOAT: tl.constexpr):
    """Some columns of a weight or a bias, or the value that stands for one that is None."""
    if parameter_ptr is None:
        values = tl.full(columns.shape, ABSENT, FLOAT)
    else:
        values = tl.load(parameter_ptr + columns, columns < WIDTH, 0.0).to(FLOAT)
    return values


@triton.jit
def plus_decay(values, decay, param):
    """values + decay * param, where a decay of zero adds nothing even to an infinite parameter, such as a mask."""
    return tl.where(decay != 0, values + decay * param, values)


@triton.jit
def is_set(flag_ptr):
    if flag_ptr is None:
        answer = tl.program_id(0) < 0
    else:
        answer = tl.load(flag_ptr) != 0
    return answer


@triton.jit
def not_finite(values):
    return (values != values) | (tl.abs(values) == float("inf"))


@triton.jit
def flag_not_finite(flag_ptr, values):
    """Set the flag if any of `values` is inf or NaN."""
    if flag_ptr is not None:
        zero = values * 0  # NaN for both
        if len(values.shape) > 0:
            zero = tl.sum(zero)
        tl.store(flag_ptr, 1, zero != 0)
