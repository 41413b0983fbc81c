"""Every launch shape of the norm kernels, against float64."""

import pytest
import torch

import apogee
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of

WIDTHS = [7, 128, 1000, 2048, 4096, 5120, 8192, 12288, 16384, 16385]


@pytest.fixture
def kernels(device):
    if apogee.backend(device) != "kernels":
        pytest.skip("the portable path has one regime")
    from apogee.kernels import layer_norm

    return layer_norm


def reference(x, weight, bias, dy, rms):
    leaves = x, weight, bias = [exact(tensor).requires_grad_() for tensor in (x, weight, bias)]
    centred = x if rms else x - x.mean(1, keepdim=True)
    y = centred / (centred.square().mean(1, keepdim=True) + 1e-3).sqrt() * weight + bias
    return (y.detach(), *torch.autograd.grad(y, leaves, exact(dy)))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])
@pytest.mark.parametrize("dtype, from_output", [(BF16, False), (F32, False), (F32, True), (F64, False)], ids=name_of)
def test_each_width(device, kernels, width, rms, dtype, from_output):
    rows = 5 if device.type == "cpu" and width > 1000 else 37 if device.type == "cpu" else 2**22 // max(width, 512) + 3
    x, dy = (torch.randn(rows, width + 8).to(device, dtype)[:, :width] for _ in range(2))
    weight, bias = ((torch.rand(width) + 0.5).to(device, dtype) for _ in range(2))
    y, mean, invvar = kernels.forward(x, weight, bias, 1e-3, rms, dtype, width)
    args = (dy, y if from_output else x, mean, invvar, weight, bias, 1e-3, rms, from_output, dtype, width)
    grads = kernels.backward(*args)
    for got, want in zip((y, *grads), reference(x, weight, bias, dy, rms)):
        assert_rounded(got, want)
    assert_same(kernels.backward(*args), grads)


@pytest.mark.parametrize("width", [768, 5120, 20000])
@pytest.mark.parametrize("dtype", [F16, F32], ids=name_of)
def test_constant_rows_give_zeros(device, kernels, width, dtype):
    x = (10 * torch.rand(8, 1)).to(device, dtype).repeat(1, width)
    assert not kernels.forward(x, None, None, 1e-12, False, dtype, width)[0].any()


@pytest.mark.parametrize("width", [1000, 40000])
def test_a_large_mean_does_not_swamp_the_variance(device, kernels, width):
    x = (torch.randn(3, width) + 4096).to(device)
    _, mean, invvar = kernels.forward(x, None, None, 0.0, False, F16, width)
    torch.testing.assert_close(exact(invvar), exact(x).var(1, unbiased=False).rsqrt(), rtol=2e-5, atol=0)
    assert_rounded(mean, exact(x).mean(1), operations=2)
