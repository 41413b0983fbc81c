"""Arguments in forms that only some callers use: NumPy's integers, and statistics with strides."""

import numpy
import torch

import fused_layer_norm_cuda
from apex.contrib.group_norm import GroupNorm
from apex.contrib.transducer import TransducerLoss
from apex.normalization import FusedLayerNorm
from support.compare import assert_same
from support.norms import assert_norm, filled, results


def test_numpy_integers_count_as_integers(device):
    assert_norm(filled(FusedLayerNorm(numpy.int64(8)), device), torch.randn(3, 8, device=device))
    x = torch.randn(2, 8, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    assert_same(*(results(GroupNorm(kind(2), kind(8)).to(device), x, x) for kind in (numpy.int64, int)))
    scores, ones = torch.randn(1, 2, 2, 4, device=device), torch.ones(1, dtype=torch.int32, device=device)
    assert_same(*(TransducerLoss()(scores, ones[None], 2 * ones, ones, kind(3)) for kind in (numpy.int64, int)))


def test_strided_statistics(device):
    (x, dy), (weight, bias) = torch.randn(2, 5, 8, device=device), torch.randn(2, 8, device=device)
    _, *statistics = fused_layer_norm_cuda.forward_affine(x, (8,), weight, bias, 1e-5)
    dense, strided = (
        fused_layer_norm_cuda.backward_affine(dy, *given, x, (8,), weight, bias, 1e-5, False)
        for given in (statistics, torch.stack(statistics, 1).unbind(1))
    )
    assert_same(strided, dense)
