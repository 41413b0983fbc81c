import pytest
import torch

import fused_index_mul_2d
from apex import amp
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.index_mul_2d.index_mul_2d import index_mul_2d_backward
from apogee.testing import gradcheck, gradgradcheck
from support.compare import BF16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of
from support.machine import needs_torch


def inputs(device, dtype=F32, count=9):
    in1, in2, grad = (torch.randn(3, rows).to(device, dtype).t().requires_grad_() for rows in (4, count, count))
    return in1, in2, torch.randint(-4, 4, (count,)).to(device), grad


def results(function, in1, in2, index, grad):
    out = function(in1, in2, index)
    return (out, *torch.autograd.grad(out, (in1, in2), grad))


def definition(in1, in2, index):
    return in1[index] * in2


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("count", [0, 2000])
def test_matches_indexing_with_many_repeats(device, dtype, count):
    in1, in2, index, grad = inputs(device, dtype, count)
    kept = grad.clone()
    want = results(definition, exact(in1).requires_grad_(), exact(in2).requires_grad_(), index.cpu(), exact(grad))
    for mine, theirs in zip(results(index_mul_2d, in1, in2, index, grad), want):
        assert mine.dtype == dtype
        assert_rounded(mine, theirs.detach(), operations=64)
    assert_same(grad, kept)


def test_higher_derivatives():
    in1, in2, index, grad = inputs("cpu", F64)
    assert gradgradcheck(index_mul_2d, (in1, in2, index))
    assert gradcheck(index_mul_2d_backward, (in1, in2, index, grad))
    assert gradgradcheck(index_mul_2d_backward, (in1, in2, index, grad))


def test_the_extension_adds_to_the_first_gradient(device):
    in1, in2, index, grad = inputs(device)
    gg1, gg2 = torch.randn_like(in1), torch.randn_like(in2)
    want = definition(in1, in2, index)
    first = torch.autograd.grad(want, (in1, in2), grad, create_graph=True)
    second = torch.autograd.grad(first, (grad, in1, in2), (gg1, gg2))
    out, d_in1, d_in2 = torch.ones_like(in2), torch.ones_like(in1), torch.ones_like(in2)
    fused_index_mul_2d.float_forward(out, in1, in2, index)
    fused_index_mul_2d.float_backward(d_in1, d_in2, grad, in1, in2, index)
    torch.testing.assert_close((out, d_in1 - 1, d_in2), (want, *first))
    fused_index_mul_2d.float_backward_backward(out, d_in1.fill_(1), d_in2, grad, gg1, gg2, in1, in2, index)
    torch.testing.assert_close((out, d_in1 - 1, d_in2), second)
    assert not out.requires_grad


def test_bad_input():
    in1, in2, index, grad = inputs("cpu")
    with pytest.raises(AssertionError, match="idx1"):
        index_mul_2d(in1, in2, index[1:])
    for name, args in [
        ("in1", (in1[0], in2, index)),
        ("in2", (in1, in2[:, :1], index)),
        ("idx1", (in1, in2, index > 0)),
    ]:
        with pytest.raises(RuntimeError, match=name):
            index_mul_2d(*args)
    with pytest.raises(RuntimeError, match="dtype"):
        index_mul_2d(in1, in2.double(), index)
    for stray in (4, -5):
        with pytest.raises(IndexError):
            index_mul_2d(in1, in2, torch.full_like(index, stray))
    out = index_mul_2d(in1, in2, index)
    index.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.backward(grad)


@needs_torch(2, 4)
def test_compiles_whole():
    args = inputs("cpu")
    compiled = torch.compile(index_mul_2d, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, *args), results(definition, *args))


def test_o1_changes_nothing(device):
    args = inputs(device, BF16)
    want = results(index_mul_2d, *args)
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(results(index_mul_2d, *args), want)
