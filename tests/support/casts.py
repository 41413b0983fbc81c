"""What the tests of O1's casts share."""

import torch

from apogee.amp import _casts as casts
from support.compare import F32, exact


def rand(where, *shape, dtype=F32):
    return (torch.rand(shape) * 0.8 + 0.1).to(where, dtype)


def assert_near(got, want, dtype, precision=None, roundings=4):
    assert (got.dtype, got.shape) == (dtype, want.shape)
    allowed = roundings * torch.finfo(precision or dtype).eps * float(exact(want).abs().max())
    assert float((exact(got) - exact(want)).abs().max()) <= allowed


def in_float64(function, *tensors):
    with casts.disable_casts():
        return function(*map(exact, tensors))
