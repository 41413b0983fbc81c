"""Forward mode, torch.func and autograd's vectorized Jacobians."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad, functional

from apogee.linalg import adjugate, det
from support.determinants import (
    F64,
    assert_near,
    hide_private_functions,
    leibniz,
    leibniz_adjugate,
    of_every_rank,
    on_each_device,
    real_and_complex,
)
from support.machine import needs_torch

pytestmark = on_each_device
with_references = pytest.mark.parametrize(
    ("ours", "reference"), [(det, leibniz), (adjugate, leibniz_adjugate)], ids=["det", "adjugate"]
)


@pytest.fixture(autouse=True, params=["private", "public"])
def torch_functions(request, monkeypatch):
    if request.param == "public":
        hide_private_functions(monkeypatch)


def on_real_pairs(function, a):
    """torch.func's Jacobians take real tensors only."""
    if not a.is_complex():
        return function, a
    return lambda x: torch.view_as_real(function(torch.complex(x[..., 0], x[..., 1]))), torch.view_as_real(a)


@with_references
@real_and_complex
def test_dual_tensors(ours, reference, dtype, where):
    a = of_every_rank(4, dtype)
    tangent = torch.randn_like(a)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(ours(forward_ad.make_dual(a.to(where), tangent.to(where))))[1]
    assert_near(got, functional.jvp(reference, a, tangent)[1], a, 3 if ours is det else 2)


@needs_torch(2, 0)
@real_and_complex
def test_dual_tensors_through_backward(dtype, where):
    a = of_every_rank(4, dtype)
    tangent = torch.randn_like(a)

    def product(function, device):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(a.to(device, copy=True).requires_grad_(), tangent.to(device))
            value = function(x)
            return forward_ad.unpack_dual(torch.autograd.grad(value, x, torch.ones_like(value))[0])[1]

    assert_near(product(det, where), product(leibniz, "cpu"), a, 2)


@needs_torch(2, 1)
@with_references
@real_and_complex
def test_all_nestings_of_jacobians_under_vmap(ours, reference, dtype, where):
    func = torch.func
    a = of_every_rank(3, dtype)[:12]
    reference, x = on_real_pairs(reference, a)
    want = func.vmap(func.jacrev(func.jacrev(reference)))(x)
    for outer, inner in itertools.product([func.jacrev, func.jacfwd], repeat=2):
        hessian = outer(inner(on_real_pairs(ours, a)[0]))
        assert_near(func.vmap(hessian)(x.to(where)), want, a, 1)
        assert_near(hessian(x[7].to(where)), want[7], a[7], 1)


@needs_torch(2, 1)
def test_third_derivatives_in_mixed_modes(where):
    rev, fwd = torch.func.jacrev, torch.func.jacfwd
    a = torch.diag(torch.tensor([1.0, 2.0, 3.0, 0.0], dtype=F64))
    want = rev(rev(rev(leibniz)))(a)
    for first, second, third in [(fwd, fwd, fwd), (rev, fwd, fwd), (fwd, rev, rev), (rev, fwd, rev)]:
        assert_near(first(second(third(det)))(a.to(where)), want, a, 1)


@needs_torch(2, 0)
@with_references
def test_vmap_over_an_inner_dimension_and_vjp(ours, reference, where):
    a = of_every_rank(3, F64)
    value, pull_back = torch.func.vjp(torch.vmap(ours, in_dims=1), a.to(where).transpose(0, 1))
    weights = torch.randn(value.shape, dtype=F64)
    want, gradient = functional.vjp(reference, a, weights)
    degree = 3 if ours is det else 2
    assert_near(value, want, a, degree)
    assert_near(pull_back(weights.to(where))[0].transpose(0, 1), gradient, a, degree - 1)


@pytest.mark.parametrize("strategy", ["reverse", pytest.param("forward", marks=needs_torch(2, 0))])
def test_vectorized_hessians(strategy, where):
    a = of_every_rank(3, F64)[6:10]
    options = {"outer_jacobian_strategy": "forward-mode"} if strategy == "forward" else {}
    got = functional.hessian(lambda x: det(x).sum(), a.to(where), vectorize=True, **options)
    assert_near(got, functional.hessian(lambda x: leibniz(x).sum(), a), a, 1)


def test_a_vectorized_hessian_keeps_its_graph(where):
    a = of_every_rank(3, F64)[7]

    def third(function, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(functional.hessian(function, x, True, vectorize=True).pow(2).sum(), x)[0]

    assert_near(third(det, a.to(where)), third(leibniz, a), a, 1)


@needs_torch(2, 0)
@real_and_complex
def test_batched_gradients_of_the_third_order(dtype, where):
    a = of_every_rank(4, dtype)
    vectors = torch.randn(3, *a.shape, dtype=dtype)

    def third(function, device):
        x, v = a.to(device, copy=True).requires_grad_(), vectors.to(device)
        (second,) = torch.autograd.grad(function(x), x, v[0], create_graph=True)
        return torch.autograd.grad(second, x, v, is_grads_batched=True)[0].transpose(0, 1)

    assert_near(third(adjugate, where), third(leibniz_adjugate, "cpu"), a, 1)
