"""Small amp runs whose right answers can be worked out by hand."""

import math

import torch
from torch import nn

from apex import amp


class Weights(nn.Module):
    """Parameters of 1. The gradient of `forward(a, b)` is a for the first and b for the second."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def forward(self, first=None, second=None):
        terms = [(self.first, first), (self.second, second)]
        return sum((param.float() * factor).sum() for param, factor in terms if factor is not None)


def start(device, level, build=lambda params: torch.optim.SGD(params, 0.125), model=None, **options):
    model = (model or Weights()).to(device)
    options = {"verbosity": 0, "max_loss_scale": 1024.0, **options}
    return amp.initialize(model, build(list(model.parameters())), opt_level=level, **options)


def backward(loss, optimizers, spoil=None, **options):
    """With `spoil`, that parameter's scaled gradient overflows."""
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()
        if spoil is not None:
            spoil.grad.view(-1)[0] = math.inf


def values(tensors):
    return [None if tensor is None else tensor.flatten()[0].item() for tensor in tensors]


def master_grads(optimizer):
    return values(param.grad for param in amp.master_params(optimizer))


def scales():
    return [entry["loss_scale"] for entry in amp.state_dict().values()]
