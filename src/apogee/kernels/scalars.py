"""Arguments that come in several forms: scalars that may be tensors, and optional vectors."""

import triton
import triton.language as tl


@triton.jit
def scalar(value, FLOAT: tl.constexpr):
    if isinstance(value, tl.tensor):
        if value.dtype.is_ptr():
            number = tl.load(value).to(FLOAT)
        else:
            number = value.to(FLOAT)
    else:
        number = tl.full((), value, FLOAT)
    return number


@triton.jit
def load_parameter(parameter_ptr, columns, ABSENT: tl.constexpr, WIDTH: tl.constexpr, FLOAT: tl.constexpr):
    """Some columns of a weight or a bias, or the value that stands for one that is None."""
    if parameter_ptr is None:
        values = tl.full(columns.shape, ABSENT, FLOAT)
    else:
        values = tl.load(parameter_ptr + columns, columns < WIDTH, 0.0).to(FLOAT)
    return values
