"""Whatever runs in float32 runs under O1, on any mix of float32 arguments and the 16-bit results of other calls."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from apogee.amp import _casts as casts
from apogee.linalg import adjugate, det
from support.machine import HAS_GPU, TORCH

pytestmark = pytest.mark.filterwarnings("ignore")

OWNERS = [torch, torch.linalg, torch.fft, torch.special, F, torch.Tensor]
# Float tensors are given by their shapes.
M, V, B, IMAGE, ROWS, CELLS = (2, 2), (2,), (2, 2, 2), (1, 2, 2, 2), "rows", "cells"
ARGUMENTS = [
    [M], [V], [M, M], [V, V], [M, V], [M, 1], [M, 0.5], [IMAGE, 1], [IMAGE, IMAGE], [M, M, M], [B, B, B], [V, M, V],
    [M, V, V], [M, M, 0.5], [M, ROWS], [M, 0, ROWS, M], [M, 0, CELLS, M], [M, CELLS, M],
]  # fmt: skip
# Kernels that torch calls itself, with arguments that it has checked, and what changes a tensor's memory or kind.
INTERNAL = ("native_", "cudnn_", "miopen_", "mkldnn_", "fbgemm_", "batch_norm_", "quantize", "fake_quantize", "q_")
INTERNAL += ("fused_", "choose_", "resize", "set_", "sparse_", "share_", "pin_", "record_", "to_mkldnn", "module_load")
NOT_ABOUT_DTYPES = {"backward", "numpy", "map_", "map2_", "cuda", "is_set_to", "view", "as_strided", "as_strided_"}


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def where(request):
    if request.param == "cpu" and TORCH < (2, 6):
        pytest.skip("this torch lacks 16-bit CPU kernels for functions that O1 leaves alone")
    return request.param


def public_names(owner):
    known = {getattr(function, "__name__", "") for function in torch.overrides.get_testing_overrides()}
    names = [name for name in dir(owner) if owner in OWNERS[1:4] or name.rstrip("_") in known]
    names = [name for name in names if not name.startswith(("_", *INTERNAL)) and name not in NOT_ABOUT_DTYPES]
    return [name for name in names if callable(getattr(owner, name)) and not isinstance(getattr(owner, name), type)]


def make(argument, where, dtype):
    if isinstance(argument, tuple):  # symmetric, positive definite, and within (0, 1)
        return (0.25 + 0.5 * torch.eye(2).expand(argument) if argument != V else torch.full(V, 0.5)).to(where, dtype)
    if argument in (ROWS, CELLS):
        return torch.tensor([0, 1] if argument == ROWS else [[0, 1], [1, 0]], device=where)
    return argument


def error_of(function, arguments, where, dtypes):
    dtypes = iter(dtypes)
    try:
        function(*(make(each, where, next(dtypes) if isinstance(each, tuple) else None) for each in arguments))
    except Exception as error:
        return error


@pytest.mark.parametrize("owner", OWNERS, ids=lambda owner: owner.__name__)
def test_every_function(where, half, owner):
    failures, tried = {}, set()
    for name, arguments in itertools.product(public_names(owner), ARGUMENTS):
        function, count = getattr(owner, name), sum(isinstance(each, tuple) for each in arguments)
        with casts.disable_casts():
            # On a GPU, a call with bad indices or values would end the process, so the CPU goes first.
            if any(error_of(function, arguments, place, [torch.float] * count) for place in sorted({"cpu", where})):
                continue
        tried.add(name)
        for dtypes in itertools.product([half, torch.float], repeat=count):
            error = error_of(function, arguments, where, dtypes)
            if error is not None and not str(error).startswith("amp "):  # the two refusals that are Apex's
                failures[name] = str(error)[:80]
    assert failures == {} and len(tried) > 10


def modules():
    sizes = [(), (2,), (2, 2), (2, 2, 1), (2, 2, 2), (2, 1, 4)]
    for name, kind in vars(nn).items():
        if isinstance(kind, type) and issubclass(kind, nn.Module) and "Parallel" not in name and name != "Transformer":
            yield from ((name, lambda kind=kind, size=size: kind(*size)) for size in sizes)
    wrappers = [nn.utils.spectral_norm, nn.utils.weight_norm, parametrizations.spectral_norm]
    wrappers += [getattr(parametrizations, "weight_norm", nn.utils.weight_norm)]
    for wrap in wrappers:
        yield wrap.__qualname__, lambda wrap=wrap: wrap(nn.Linear(2, 2))
    for way in ("matrix_exp", "cayley", "householder"):
        yield way, lambda way=way: parametrizations.orthogonal(nn.Linear(2, 3), orthogonal_map=way)


def test_an_einsum_that_was_imported_before():
    einsum, x = torch.einsum, torch.ones(2, 2)
    casts.install(["cpu"])
    assert einsum("ij,jk", x @ x, x).tolist() == [[4, 4], [4, 4]]


def test_every_module_and_parametrization(where, half):
    def trained(build):
        def run(*inputs):
            output = build().to(inputs[0].device)(*(x.requires_grad_(x.is_floating_point()) for x in inputs))
            (output[0] if isinstance(output, tuple) else output).sum().backward()

        return run

    failures, tried = {}, set()
    inputs = [[M], [B], [IMAGE], [(1, 2, 2, 2, 2)], [M, M], [B, B], [M, ROWS], [B, B, B]]
    for (name, build), arguments in itertools.product(modules(), inputs):
        count = sum(isinstance(each, tuple) for each in arguments)
        with casts.disable_casts():
            places = sorted({"cpu", where})
            if name in tried or any(error_of(trained(build), arguments, at, [torch.float] * count) for at in places):
                continue
        tried.add(name)
        for dtypes in itertools.product([half, torch.float], repeat=count):
            error = error_of(trained(build), arguments, where, dtypes)
            if error is not None and name != "BCELoss":
                failures[name] = str(error)[:80]
    assert failures == {} and len(tried) > 120 and {"cayley", "spectral_norm", "LSTM"} <= tried


@pytest.mark.parametrize("function", [det, adjugate, lambda a: a.inverse(), lambda a: torch.svd_lowrank(a, 2)[1]])
def test_linear_algebra_on_a_product(function):
    a = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    want = function((a @ a).double())
    casts.install(["cpu"])
    torch.testing.assert_close(function(a @ a), want.float())
