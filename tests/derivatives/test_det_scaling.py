"""Scaling rows and columns by powers of two scales each derivative by the powers that its formula says."""

import pytest
import torch

from apogee.linalg import adjugate, det
from support.determinants import C128, F64, assert_near, leibniz, leibniz_adjugate, on_each_device

COUNT = 60
KINDS = ["full", "whole", "with zeros", "triangular"]


def family(kind, n, dtype):
    """A third each of rank n, n - 1 and n - 2, if the zeros allow it. Half are transposed."""
    a = torch.randint(-4, 5, (COUNT, n, n)).to(dtype) if kind == "whole" else torch.randn(COUNT, n, n, dtype=dtype)
    a = a * (torch.rand(a.shape) < 0.6) if kind == "with zeros" else a
    a = (a + 3 * torch.eye(n)).triu() if kind == "triangular" else a
    a[1::3, -1] = 0.75 * a[1::3, 0] - 3 * a[1::3, 1]
    a[2::3, -2:] = a[2::3, :1] * torch.tensor([[3.0], [-0.7]])
    a = a[:, torch.randperm(n)]
    return torch.cat([a[::2], a[1::2].transpose(1, 2)])


def scalings(n, reach):
    """The factors of the entries and of the cofactors. Some scale only rows, some only columns, and most both."""
    rows, columns = torch.randint(-reach, reach + 1, (2, COUNT, n, 1)).double()
    rows[::5], columns[1::5] = 0, 0
    entries = rows + columns.transpose(1, 2)
    return entries.exp2(), ((rows + columns).sum(1, keepdim=True) - entries).exp2()


def derivatives(function, a, directions):
    """The cofactors, and then their derivative along each direction in turn."""
    a = a.detach().requires_grad_()
    value = function(a)
    results = list(torch.autograd.grad(value, a, torch.ones_like(value), create_graph=True))
    for direction in directions:
        results += torch.autograd.grad(results[-1], a, direction.to(a), create_graph=True)
    return [result.detach().cpu() for result in results]


@on_each_device
@pytest.mark.parametrize("dtype, reach", [(F64, 40), (F64, 6), (C128, 40), (torch.float32, 8)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [3, 4])
def test_the_answer_scales_with_the_matrix(n, kind, dtype, reach, where):
    wide, tolerance = (F64, 2e-4) if dtype is torch.float32 else (dtype, 1e-11)
    a, directions = family(kind, n, wide).to(dtype).to(wide), torch.randn(2, COUNT, n, n, dtype=wide)
    of_entries, of_cofactors = scalings(n, reach)
    scaled = (a * of_entries).to(where, dtype)
    assert_near(adjugate(scaled).cpu() / of_cofactors.transpose(1, 2), leibniz_adjugate(a), a, n - 1, tolerance)
    results = derivatives(det, scaled, directions * of_entries)
    for order, (got, want) in enumerate(zip(results, derivatives(leibniz, a, directions)), 1):
        assert_near(got / of_cofactors, want, a, n - order, tolerance)


@on_each_device
@pytest.mark.parametrize("filled", [1, 0.5, 0.15])
@pytest.mark.parametrize("kind", KINDS)
def test_directions_that_are_not_scaled_along(kind, filled, where):
    a = family(kind, 3, F64) * scalings(3, 40)[0]
    directions = torch.randn(2, *a.shape, dtype=F64) * (torch.rand(2, *a.shape) < filled)
    results = derivatives(det, a.to(where), directions)
    for order, (got, want) in enumerate(zip(results, derivatives(leibniz, a, directions)), 1):
        assert_near(got, want, a, 3 - order)


@pytest.mark.parametrize(
    "matrix, columns",
    [([[-4, -6, 8], [-1, 2, 2], [0, 6, 0]], [-17, -27, 36]), ([[2.0**-70, 1], [1, 1]], [100, 0])],
    ids=["singular", "the scale makes a tiny entry the pivot"],
)
def test_each_cofactor_under_badly_scaled_columns(matrix, columns):
    a = torch.tensor(matrix, dtype=F64) * torch.tensor(columns, dtype=F64).exp2()
    for each in (a, a.t()):
        assert torch.allclose(adjugate(each), leibniz_adjugate(each), rtol=1e-14, atol=0)


def test_a_long_band_keeps_its_far_corner():
    """The inverse of I - shift is all ones above the diagonal, whatever the evening does to the band."""
    n = 40
    scale = torch.randint(-30, 31, (n,)).double().exp2()
    a = (torch.eye(n, dtype=F64) - torch.ones(n - 1, dtype=F64).diag(1)) * scale / scale[:, None]
    a[-1, -1] = 0
    want = torch.zeros(n, n, dtype=F64).index_fill(1, torch.tensor([n - 1]), 1)
    assert torch.allclose(adjugate(a) / scale * scale[:, None], want, rtol=1e-13, atol=1e-13)
