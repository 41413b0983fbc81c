"""Polynomial references for det and adjugate, and the matrices to try them at."""

import itertools

import pytest
import torch

from apogee.linalg import _private
from support.machine import HAS_GPU

F64, C128 = torch.float64, torch.complex128
on_each_device = pytest.mark.parametrize("where", ["cpu", "cuda"] if HAS_GPU else ["cpu"])
real_and_complex = pytest.mark.parametrize("dtype", [F64, C128], ids=["real", "complex"])

# The matrix at which torch's own check of the second derivative failed. Its digits give rank 2 to about 1e-6.
RANK_TWO = [[0.080387, 0.19792, 0.0028592], [0.14263, 0.12011, -0.059408], [0.070626, -0.35436, -0.1449]]


def leibniz(a):
    n = a.shape[-1]
    orders = list(itertools.permutations(range(n)))
    signs = [(-1) ** sum(i > j for i, j in itertools.combinations(order, 2)) for order in orders]
    terms = torch.tensor(signs, dtype=a.dtype)
    for row in range(n):
        terms = terms * a[..., row, :].index_select(-1, torch.tensor([order[row] for order in orders]))
    return terms.sum(-1)


def leibniz_adjugate(a):
    n = a.shape[-1]
    others = [torch.tensor([k for k in range(n) if k != i]) for i in range(n)]
    minors = [[a.index_select(-2, others[j]).index_select(-1, others[i]) for j in range(n)] for i in range(n)]
    signs = torch.tensor([[(-1) ** (i + j) for j in range(n)] for i in range(n)], dtype=a.dtype)
    return leibniz(torch.stack([torch.stack(row, -3) for row in minors], -4)) * signs


def of_every_rank(n, dtype):
    """A batch with each rank, by rounding and exactly, and the matrices at which simpler methods fail."""
    matrices = []
    for rank in range(n + 1):
        left, right = torch.randn(n, rank, dtype=dtype), torch.randn(rank, n, dtype=dtype)
        whole = torch.randint(-2, 3, (n, rank)).to(dtype) @ torch.randint(-2, 3, (rank, n)).to(dtype)
        matrices += [left @ right, whole, torch.diag((torch.arange(n) < rank).to(dtype))]
    u, _, vh = torch.linalg.svd(torch.randn(n, n, dtype=dtype))
    for small in (0.0, 1e-2, 1e-5, 1e-8, 1e-12):
        for count in (1, 2):
            values = torch.ones(n, dtype=dtype)
            values[-count:] = small
            scaled = values[:, None] * torch.randn(n, n, dtype=dtype)
            matrices += [u * values @ vh, scaled, scaled.t()]
    return torch.stack([*matrices, 1e-5 * torch.eye(n, dtype=dtype)])


def assert_near(got, want, matrices, degree, tolerance=1e-11):
    """For each matrix, compare with the largest entry of `want`, or with max|A|^degree if that is larger."""
    assert got.shape == want.shape
    size = matrices.detach().abs().amax((-2, -1)).reshape(-1)
    got, want = (tensor.detach().cpu().reshape(len(size), -1) for tensor in (got, want))
    scale = torch.maximum(want.abs().amax(1), size ** max(degree, 0))
    error = (got - want).abs().amax(1)
    assert bool((error <= tolerance * scale).all()), error / scale


def hide_private_functions(monkeypatch):
    for name in ("_det_with_lu", "_set_forward_mode", "_is_legacy_batched", "_is_transforming"):
        monkeypatch.setattr(_private, name, None)
