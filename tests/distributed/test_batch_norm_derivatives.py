"""SyncBatchNorm's derivatives of orders 1 to 3, in each mix of modes, against those of its formula."""

import itertools

import pytest
import torch
import torch.distributed as dist

from apex.parallel import SyncBatchNorm
from apogee._runtime.versions import TORCH
from support.compare import F64, assert_rounded
from support.machine import HAS_GPU, needs_torch
from support.ranks import SHARED_GPU, on_ranks

EPS = 0.25
MIXES = [
    "".join(mix) for order in (1, 2, 3) for mix in itertools.product("rf" if TORCH >= (2, 4) else "r", repeat=order)
]


def formula(x, weight, bias):
    centered = x - x.mean((0, 2), keepdim=True)
    return centered / (centered.square().mean((0, 2), keepdim=True) + EPS).sqrt() * weight[:, None] + bias[:, None]


def ours(x, weight, bias):
    layer = SyncBatchNorm(len(weight), EPS, affine=False, track_running_stats=False)
    del layer.weight, layer.bias
    layer.weight, layer.bias = weight, bias
    return layer(x)


def derivative(function, mix, device):
    """At one point of a line. A pure reverse mix uses plain autograd, which takes another way than torch.func."""
    at = torch.tensor(0.3, dtype=F64, device=device)
    if "f" not in mix:
        value = function(at.requires_grad_())
        for order in range(len(mix)):
            (value,) = torch.autograd.grad(value, at, create_graph=order < len(mix) - 1)
        return value
    for mode in mix:
        function = (torch.func.grad if mode == "r" else torch.func.jacfwd)(function)
    return function(at)


def compare(device, rank=0, size=1):
    base, direction, weights = torch.randn(3, 3 * size, 2, 4, dtype=F64).to(device)
    affine, slopes = torch.randn(2, 2, 2, dtype=F64).to(device)

    def along_the_line(norm, rows):
        return lambda t: (norm(base[rows] + t * direction[rows], *(affine + t * slopes)).sin() * weights[rows]).sum()

    for mix in MIXES:
        got = derivative(along_the_line(ours, slice(3 * rank, 3 * rank + 3)), mix, device).clone()
        if size > 1:
            dist.all_reduce(got)
        want = derivative(along_the_line(formula, slice(None)), mix, device)
        assert_rounded(got, want.cpu(), operations=1000)


@pytest.mark.parametrize("where", ["cpu", *["cuda"] * HAS_GPU])
def test_alone(where):
    compare(where)


@on_ranks(2, SHARED_GPU)
def test_across_ranks(device):
    compare(device, dist.get_rank(), dist.get_world_size())


@needs_torch(2, 0)
def test_forward_mode_updates_and_uses_the_running_statistics():
    from torch.autograd import forward_ad

    layer, reference, x = SyncBatchNorm(2).double(), torch.nn.BatchNorm1d(2).double(), torch.randn(5, 2, dtype=F64)
    for training in (True, False):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            got, want = (forward_ad.unpack_dual(each.train(training)(dual)) for each in (layer, reference))
        for mine, theirs in zip([*got, layer.running_var], [*want, reference.running_var]):
            assert_rounded(mine, theirs.detach())


def test_batched_gradients_and_writes_to_the_result():
    x, weight, bias = torch.randn(3, 2, 4, dtype=F64), *torch.randn(2, 2, dtype=F64)
    jacobian = torch.autograd.functional.jacobian
    got = jacobian(lambda x: ours(x, weight, bias).relu_(), x, vectorize=True)
    assert_rounded(got, jacobian(lambda x: formula(x, weight, bias).relu(), x))
