"""Every way of launching the norm kernels, against float64."""

import itertools

import pytest
import torch

import fused_layer_norm_cuda
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apogee.nn import functional
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, exact, name_of
from support.machine import HAS_GPU
from support.norms import KINDS, assert_norm, filled

# Each side of each boundary between launch shapes. The emulator compiles slowly, so it takes every seventh.
WIDTHS = [2**power + extra for power in range(3, 16) for extra in (0, 1, 8)] + [768, 12288, 65544]
CASES = [(width, dtype, dtype, False) for width in WIDTHS for dtype in (BF16, F32)]
CASES += [(width, F32, F32, True) for width in WIDTHS[::4]]
CASES += [(width, *pair, False) for width in (4104, 8200, 12288) for pair in itertools.permutations(FLOATS[1:], 2)]


@pytest.mark.parametrize("width, dtype, weight_dtype, from_output", CASES if HAS_GPU else CASES[::7], ids=name_of)
@KINDS
def test_each_width(kernels, kind, width, dtype, weight_dtype, from_output):
    rows = 2**19 // max(width, 128) + 3 if HAS_GPU else 11 if width < 1000 else 3
    x = torch.randn(rows, width + 8).to(kernels, dtype)[:, :width]
    assert_norm(filled(kind(width, memory_efficient=from_output), kernels, weight_dtype), x)


@KINDS
@pytest.mark.parametrize("width", [24, 2048])
def test_more_rows_than_teams(kernels, kind, width):
    rows = (2**24 if HAS_GPU else 2**16) // width + 3
    assert_norm(filled(kind(width), kernels), torch.randn(rows, width, device=kernels))


@pytest.mark.parametrize("width", [768, 5120, 40000])
@pytest.mark.parametrize("dtype", [F16, F32], ids=name_of)
def test_constant_rows_give_zeros(kernels, width, dtype):
    x = (10 * torch.rand(8, 1)).to(kernels, dtype).repeat(1, width)
    assert not functional.layer_norm(x, width, eps=1e-12).any()


@pytest.mark.parametrize("width", [1000, 40000])
def test_a_large_mean_does_not_swamp_the_variance(kernels, width):
    x = (torch.randn(3, width) + 4096).to(kernels)
    _, mean, invvar = fused_layer_norm_cuda.forward(x, [width], 0.0)
    torch.testing.assert_close(exact(invvar), exact(x).var(1, unbiased=False).rsqrt(), rtol=2e-5, atol=0)
    assert_rounded(mean, exact(x).mean(1), operations=2)


@pytest.mark.parametrize("dtype, out_dtype", [(F32, BF16), (BF16, F32), (F16, F64)], ids=name_of)
def test_the_output_in_another_dtype(device, dtype, out_dtype):
    layer = filled(FusedRMSNorm(24), device)

    def function(x):
        return functional.rms_norm(x, 24, layer.weight, 1e-5, out_dtype=out_dtype)

    assert assert_norm(layer, torch.randn(3, 24).to(device, dtype), function=function).dtype is out_dtype


def test_torchs_options(device):
    layer, x = FusedLayerNorm(8, bias=False).to(device), torch.randn(3, 8, device=device)
    assert list(layer.state_dict()) == ["weight"] and layer.bias is None
    assert_norm(layer, x)
    tiny = 1e-4 * x
    wanted = exact(tiny) / (exact(tiny).square().mean(1, keepdim=True) + torch.finfo(F32).eps).sqrt()
    for got in (FusedRMSNorm(8, eps=None).to(device)(tiny), functional.rms_norm(tiny, [8])):
        assert_rounded(got, wanted)


def test_a_large_float32_input_is_not_cast_first(device):
    from apex.normalization.fused_layer_norm import fused_layer_norm

    x = torch.tensor([[1e5, 1e5 + 2]], device=device)
    with torch.autocast(device.type, dtype=F16 if device.type == "cuda" else BF16):
        assert fused_layer_norm(x, [2], 0.0).tolist() == [[-1, 1]]
