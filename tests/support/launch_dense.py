"""Calls that launch every kernel of the dense layers."""

import torch

from apogee.ops import dispatch
from apogee.portable import dense
from support.compare import BF16


def launch(device):
    for activation in (dense.RELU, dense.SIGMOID, dense.GELU):
        grad, kept = torch.randn(2, 37, 1000, device=device, dtype=BF16)  # ragged in both directions
        dispatch.choose(dense.activation_and_bias_gradients, grad)(grad, kept, activation)
