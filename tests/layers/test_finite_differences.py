"""The derivatives of the fused layers agree with finite differences of their own values."""

import pytest
import torch

from apex.contrib.conv_bias_relu import ConvBiasReLU
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.mlp import mlp_function
from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine
from apogee.testing import gradcheck, gradgradcheck
from support.compare import F32, F64


def integers(values, like, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=like.device)


# name: function, and the shapes of its variables
LAYERS = {
    "layer_norm": (lambda x, w, b: fused_layer_norm_affine(x, w, b, (8,)), [(3, 8), (8,), (8,)]),
    "rms_norm": (lambda x, w: fused_rms_norm_affine(x, w, (8,)), [(3, 8), (8,)]),
    "cross_entropy": (lambda x: SoftmaxCrossEntropyLoss.apply(x, integers([1, 4, 2], x), 0.1, -100), [(3, 5)]),
    "mlp": (lambda *args: mlp_function(1, 2, *args), [(3, 4), (8, 4), (2, 8), (8,), (2,)]),
    "conv_bias_relu": (lambda *args: ConvBiasReLU(*args, 1, 1), [(1, 2, 3, 3), (2, 2, 3, 3), (1, 2, 1, 1)]),
}


def variables(name, device, dtype):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in LAYERS[name][1]]


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_in_float32(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert gradcheck(LAYERS[name][0], variables(name, device, F32), fast_mode=True)


@pytest.mark.parametrize("name", LAYERS)
def test_two_derivatives_in_float64(name):
    function, inputs = LAYERS[name][0], variables(name, "cpu", F64)
    assert gradcheck(function, inputs) and gradgradcheck(function, inputs, fast_mode=True)
