"""Calls that launch every kernel of the losses."""

import torch

from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from support.compare import F16


def launch(device):
    logits = torch.randn(3, 5003, device=device, dtype=F16, requires_grad=True)
    labels = torch.tensor([5002, -100, 0], device=device)
    SoftmaxCrossEntropyLoss.apply(logits, labels, 0.1, -100).sum().backward()
