"""Running the ops' samples."""

import torch

from support.compare import exact


def leaves_of(inputs):
    return [each for each in inputs if torch.is_tensor(each) and each.requires_grad]


def outputs_of(function, inputs):
    outputs = function(*inputs)
    return [outputs] if torch.is_tensor(outputs) else list(outputs)


def widened(inputs):
    """On the CPU, with floats in float64."""

    def widen(x):
        return exact(x).requires_grad_(x.requires_grad) if x.is_floating_point() else x.cpu()

    return [widen(each) if torch.is_tensor(each) else each for each in inputs]


def pattern(like):
    """Values that every dtype holds exactly."""
    steps = torch.arange(like.numel(), device=like.device).view(like.shape)
    return ((steps * 7 % 31 - 12).float() / 8).to(like.dtype)


def outcome(function, inputs):
    """The outputs, and then the leaves' gradients."""
    outputs = outputs_of(function, inputs)
    used = [each for each in outputs if each.requires_grad]
    return [*outputs, *torch.autograd.grad(used, leaves_of(inputs), list(map(pattern, used)))]
