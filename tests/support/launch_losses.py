"""Calls that launch every kernel of the losses."""

import torch

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from support.compare import F16


def launch(device):
    logits = torch.randn(3, 5003, device=device, dtype=F16, requires_grad=True)
    labels = torch.tensor([5002, -100, 0], device=device)
    SoftmaxCrossEntropyLoss.apply(logits, labels, 0.1, -100).sum().backward()

    logits = torch.randn(30, 96, device=device, dtype=F16, requires_grad=True)
    targets = torch.arange(-2, 28, device=device)
    focal_loss(logits, targets, torch.ones(1, device=device), 90, 0.25, 1.5).backward()
