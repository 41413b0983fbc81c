"""Values, reverse mode, range and bad input."""

import math

import pytest
import torch

from apex import amp
from apogee.cli.bench import linalg as bench
from apogee.linalg import _any_rank, _private, adjugate, det
from support.determinants import (
    C128,
    F64,
    RANK_TWO,
    assert_near,
    hide_private_functions,
    leibniz,
    leibniz_adjugate,
    of_every_rank,
    on_each_device,
    real_and_complex,
)
from support.machine import needs_torch

both_functions = pytest.mark.parametrize("function", [det, adjugate])


def derivatives(function, a, vectors):
    """The value, then one derivative for each vector. Each vector depends on `a`, so that all rules take part."""
    a = a.detach().requires_grad_()
    results = [function(a)]
    for vector in vectors:
        last = results[-1]
        vector = vector.to(a) + (a - a.detach())
        weights = vector if last.shape == a.shape else vector[..., 0, 0]
        results += torch.autograd.grad(last, a, weights, create_graph=True)
    return results


def gradient_and_hvp(function, a, vector):
    a = a.detach().requires_grad_()
    value = function(a)
    (gradient,) = torch.autograd.grad(value, a, torch.ones_like(value), create_graph=True)
    return gradient.detach(), torch.autograd.grad(gradient, a, vector.to(a))[0]


def check_orders(a, where, dtype):
    n = a.shape[-1]
    vectors = torch.randn(4, *a.shape, dtype=a.dtype)
    single = dtype in (torch.float32, torch.complex64)
    for ours, reference, spent in [(det, leibniz, 0), (adjugate, leibniz_adjugate, 1)][:n]:
        results = derivatives(ours, a.to(where, dtype), vectors[spent:])
        for order, (got, want) in enumerate(zip(results, derivatives(reference, a, vectors[spent:])), spent):
            assert (got.dtype, got.device.type) == (dtype, where)
            assert_near(got, want, a, n - order, 2e-4 if single else 1e-11)


@on_each_device
@pytest.mark.parametrize("dtype", [F64, C128, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
def test_every_rank_and_order_against_leibniz(n, dtype, where):
    wide = C128 if dtype.is_complex else F64
    check_orders(of_every_rank(n, wide).to(dtype).to(wide), where, dtype)


@on_each_device
@real_and_complex
def test_without_private_functions(dtype, where, monkeypatch):
    hide_private_functions(monkeypatch)
    a = of_every_rank(4, dtype)
    check_orders(a, where, dtype)
    assert_near(_private.factor_transpose(a.to(where))[0], leibniz(a), a, 4)


@on_each_device
@real_and_complex
def test_single_matrices_and_strided_batches(dtype, where):
    a = of_every_rank(3, dtype)
    for matrices in (a[6], a[7], a[9], a[9].t(), a[:24].reshape(4, 6, 3, 3).permute(1, 0, 3, 2)[::2], a.conj()):
        check_orders(matrices, where, dtype)


@on_each_device
def test_the_reported_matrices(where):
    printed = torch.tensor(RANK_TWO, dtype=F64)
    u, values, vh = torch.linalg.svd(printed)
    check_orders(torch.stack([printed, u * (values * torch.tensor([1, 1, 0])) @ vh]), where, F64)
    a = torch.tensor([[1.0, 2.0], [2.0, 4.0]], device=where, requires_grad=True)
    det(a).backward()
    assert torch.allclose(a.grad.cpu(), torch.tensor([[4.0, -2.0], [-2.0, 1.0]]))


@on_each_device
@pytest.mark.parametrize("nullity", [0, 1, 2])
def test_a_large_matrix(nullity, where):
    n = 200
    u, v = torch.linalg.qr(torch.randn(2, n, n, dtype=F64))[0]
    values = (torch.rand(n, dtype=F64) + 0.6) * (torch.arange(n) >= nullity)
    vector = torch.randn(n, n, dtype=F64)
    a = u * values @ v.t()
    gradient, product = gradient_and_hvp(det, a.to(where), vector)

    def cofactors(matrix):
        return torch.linalg.det(matrix) * torch.linalg.inv(matrix).t()

    # Cauchy's formula on a circle of invertible matrices gives the first two Taylor coefficients.
    points = 0.02 * torch.exp(2j * math.pi * (torch.arange(16, dtype=F64) + 0.5) / 16)
    samples = torch.stack([cofactors(a + point * vector / n**0.5) for point in points])
    unit = torch.full((1, 1), float(values[nullity:].prod()) / n, dtype=F64)
    assert_near(gradient, samples.mean(0).real, unit, 1, 1e-9)
    assert_near(product, (samples / points[:, None, None]).mean(0).real * n**0.5, unit, 1, 1e-9)


@on_each_device
@pytest.mark.parametrize("singular", [False, True])
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (F64, [40, 13, -13, -40]),
        (F64, [-300] * 4),
        (F64, [-265] * 4),
        (F64, [300] * 4),
        (F64, [-530, -530, 400, 400]),
        (F64, [-530, 400, -530, 400]),
        (torch.float32, [-35] * 4),
        (torch.float32, [-72, -72, 40, 40]),
        (torch.float32, [-72, 40, -72, 40]),
    ],
    ids=str,
)
def test_the_gradient_survives_scaling(dtype, exponents, singular, where):
    a = torch.randn(4, 4).to(F64)
    if singular:
        a[3] = a[0] + a[1]
    rows = torch.tensor([2.0**exponent for exponent in exponents], dtype=F64)[:, None]
    cofactor_rows = torch.tensor([2.0 ** (sum(exponents) - exponent) for exponent in exponents], dtype=F64)[:, None]
    scaled = (a * rows).to(where, dtype).requires_grad_()
    det(scaled).backward()
    assert_near(scaled.grad.cpu() / cofactor_rows, leibniz_adjugate(a).t(), a, 3, 1e-11 if dtype is F64 else 2e-4)


@on_each_device
@real_and_complex
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_matrix_spoils_only_itself(bad, dtype, where):
    a = of_every_rank(4, dtype)
    vectors = torch.randn(3, *a.shape, dtype=dtype)
    spoiled = a.clone()
    spoiled[0, 1, 2] = bad
    results = derivatives(det, spoiled.to(where), vectors)
    for order, (got, want) in enumerate(zip(results, derivatives(leibniz, a, vectors))):
        assert_near(got[1:], want[1:], a[1:], 4 - order)
        assert order == 0 or got[0].isnan().all()


@on_each_device
@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3), (2, 1, 1)])
def test_empty_and_one_by_one(shape, where):
    a = torch.zeros(shape, device=where, requires_grad=True)
    assert torch.equal(det(a).cpu(), torch.full(shape[:-2], float(shape[-1] == 0)))
    assert torch.equal(adjugate(a), torch.ones_like(a))
    gradient, product = gradient_and_hvp(det, a, torch.ones(shape))
    assert torch.equal(gradient, torch.ones_like(a))
    assert torch.equal(product, torch.zeros_like(a))


@both_functions
def test_bad_input(function):
    for a, cause in [
        (torch.ones(2, 3), "square"),
        (torch.ones(3), "square"),
        (torch.ones(2, 2, dtype=torch.int64), "int64"),
        (torch.ones(2, 2, dtype=torch.float16), "float16"),
        (torch.eye(2).to_sparse(), "dense"),
    ]:
        with pytest.raises(RuntimeError):
            torch.linalg.det(a)
        with pytest.raises(RuntimeError, match=f"{function.__name__}.*{cause}"):
            function(a)
    with pytest.raises(TypeError, match="list"):
        function([[1.0]])


def test_a_high_order_that_needs_too_much_memory_is_refused(monkeypatch):
    a = torch.eye(500, dtype=F64, requires_grad=True)
    second = torch.autograd.grad(adjugate(a).sum(), a, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="order 3 of det.* 3.73 GiB.* 2 GiB.*APOGEE_DET_MAX_GIB"):
        second.sum().backward()
    assert a.grad is None
    assert torch.equal(a, torch.eye(500, dtype=F64))
    for setting, error in (("1e-9", RuntimeError), ("much", ValueError)):
        monkeypatch.setenv("APOGEE_DET_MAX_GIB", setting)
        with pytest.raises(error, match=setting[:2]):
            derivatives(det, torch.eye(3), torch.ones(3, 3, 3))


@on_each_device
def test_hessian_vector_products_need_no_third_derivative(where, monkeypatch):
    monkeypatch.setenv("APOGEE_DET_MAX_GIB", "0")
    a, vector = of_every_rank(4, F64)[9], torch.randn(4, 4, dtype=F64)
    for product in (torch.autograd.functional.hvp, torch.autograd.functional.vhp):
        assert_near(product(det, a.to(where), vector.to(where))[1], product(leibniz, a, vector)[1], a, 2)


@on_each_device
def test_only_the_failing_matrices_take_the_slow_way(where, monkeypatch):
    counts = []
    original = _any_rank.cofactor_derivative
    monkeypatch.setattr(_any_rank, "cofactor_derivative", lambda a, rest: counts.append(len(a)) or original(a, rest))
    a = torch.eye(4) + 0.1 * torch.randn(5, 4, 4)
    gradient_and_hvp(det, a.to(where), a)
    orthogonal = torch.linalg.qr(torch.randn(128, 128))[0]  # its small pivots fail the quick test for underflow
    gradient_and_hvp(det, orthogonal.to(where), orthogonal)
    assert counts == []
    a[2, 1] = 0
    gradient_and_hvp(det, a.to(where), a)
    assert counts == [1, 1]


def test_the_adjugate_can_be_written_to():
    a = of_every_rank(3, F64).requires_grad_()
    got, want = (torch.autograd.grad(f(a).mul_(2).sum(), a)[0] for f in (adjugate, leibniz_adjugate))
    assert_near(got, want, a, 1)


@on_each_device
@pytest.mark.parametrize("mode", ["autocast", "O1"])
def test_mixed_precision_changes_nothing(mode, where):
    a = of_every_rank(4, F64).float()
    vector = torch.randn_like(a)
    wanted = gradient_and_hvp(leibniz, a.double(), vector)
    if mode == "O1":
        amp.initialize(torch.nn.Linear(1, 1).to(where), opt_level="O1", verbosity=0)
    with torch.autocast(where, enabled=mode == "autocast", dtype=torch.half if where == "cuda" else torch.bfloat16):
        results = gradient_and_hvp(det, a.to(where), vector)
    amp.deinitialize()
    for order, (got, want) in enumerate(zip(results, wanted), 1):
        assert_near(got, want, a.double(), 4 - order, 2e-4)


@needs_torch(2, 0)
def test_inside_a_compiled_function():
    a = of_every_rank(3, F64).requires_grad_()
    compiled = torch.compile(lambda x: det(2 * x).sum() + adjugate(x).sum(), backend="eager")
    want = torch.autograd.grad(leibniz(2 * a).sum() + leibniz_adjugate(a).sum(), a)[0]
    assert_near(torch.autograd.grad(compiled(a), a)[0], want, a, 2)


@on_each_device
def test_the_benchmark_compares_like_with_like(where):
    for job in bench.jobs(torch.device(where)):
        results = []
        for setup in job.contenders.values():
            torch.manual_seed(0)
            results.append(setup()())
        assert torch.allclose(*results, rtol=1e-9, atol=1e-9)
