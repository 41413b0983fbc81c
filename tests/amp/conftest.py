import pytest

from apogee.amp import _casts as casts
from support.compare import BF16, F16, name_of
from support.machine import HAS_GPU


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def where(request):
    return request.param


@pytest.fixture(params=[F16, BF16], ids=name_of)
def half(request, where):
    casts.install([where], request.param)
    return request.param
