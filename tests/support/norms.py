"""LayerNorm and RMSNorm from their definitions."""

import pytest
import torch

from apogee.nn import FusedLayerNorm, FusedRMSNorm
from support.compare import F32, F64, assert_rounded, exact

KINDS = pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm], ids=["layer", "rms"])


def filled(layer, device, dtype=F32):
    """`layer` with parameters of both signs, away from zero."""
    for parameter in layer.parameters():
        parameter.data = (torch.rand(parameter.shape) + 0.5) * torch.randn(parameter.shape).sign()
    return layer.to(device, dtype)


def formula(layer, x, weight=1, bias=0):
    rank = len(layer.normalized_shape) if hasattr(layer, "eps") else 1
    rows = x.flatten(-rank)
    if not isinstance(layer, FusedRMSNorm):
        rows = rows - rows.mean(-1, keepdim=True)
    eps = layer.eps if hasattr(layer, "eps") else layer.epsilon
    return (rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt()).reshape(x.shape) * weight + bias


def results(layer, x, dy, function=None):
    """y and the gradients of x and the parameters."""
    x = x.detach().requires_grad_()
    y = (function or layer)(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y.dtype))]


def reference(layer, x, dy):
    inputs = [exact(each).requires_grad_() for each in (x, *layer.parameters())]
    y = formula(layer, *inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, exact(dy))]


def assert_norm(layer, x, dy=None, function=None):
    """Each result is right but for one rounding. Returns y."""
    if dy is None:
        dy = torch.randint(-16, 17, x.shape, device=x.device) / 8  # exact in every dtype
    got, operands = results(layer, x, dy, function), [x, *layer.parameters()]
    assert [each.dtype for each in got[1:]] == [each.dtype for each in operands]
    for mine, want in zip(got, reference(layer, x, dy)):
        assert_rounded(mine, want, F64 if any(each.dtype is F64 for each in operands) else F32)
    return got[0]
