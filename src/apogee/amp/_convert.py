"""Change a model's floating dtype in place, keeping each Parameter's identity."""

from __future__ import annotations

from typing import Iterable

import torch
from torch import nn


def is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and bool(module.affine)


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert the module's own floating parameters, their gradients and its buffers, but not its children's."""
    _convert_tensors([*module.parameters(recurse=False), *module.buffers(recurse=False)], dtype)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert every submodule except affine batch norms, and return `network`."""
    for module in network.modules():
        if not is_affine_batch_norm(module):
            convert_module(module, dtype)
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
    return network


def _convert_tensors(tensors: Iterable[torch.Tensor], dtype: torch.dtype) -> None:
    for tensor in tensors:
        if not tensor.is_floating_point() or tensor.dtype == dtype:
            continue
        grad = tensor.grad if tensor.is_leaf else None
        tensor.data = tensor.data.to(dtype)
        if grad is not None:
            tensor.grad = grad.detach().to(dtype)
