"""Change a model's floating dtype in place, keeping each Parameter's identity. Complex tensors stay as they are."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn


def is_batch_norm(module: nn.Module) -> bool:
    """Or an instance norm with running statistics, which would overflow float16 as well."""
    tracks = isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats
    return tracks or isinstance(module, nn.modules.batchnorm._BatchNorm)


def _follow_with_grad_dtype(tensor: Tensor) -> None:
    """Once it has been set, it stays. None at least lets the program convert a float32 model further."""
    if tensor.is_leaf and getattr(tensor, "grad_dtype", tensor.dtype) is not tensor.dtype:
        tensor.grad_dtype = None if tensor.dtype is torch.float32 else tensor.dtype  # type: ignore[attr-defined]


def convert_model(model: nn.Module, dtype: torch.dtype) -> None:
    """As `model.to` does, which modules may extend to tensors of their own."""
    model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    for param in model.parameters():
        _follow_with_grad_dtype(param)


def convert_tensor(tensor: Tensor, dtype: torch.dtype, values: Tensor | None = None) -> None:
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return
    grad = tensor.grad if tensor.is_leaf else None
    if grad is not None:
        tensor.grad = None
    tensor.data = (tensor if values is None else values).data.to(dtype)
    _follow_with_grad_dtype(tensor)
    if grad is not None:
        tensor.grad = grad.detach().to(dtype)


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert the module's own floating parameters, their gradients and its buffers, but not its children's."""
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        convert_tensor(tensor, dtype)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def convert_modules(network: nn.Module, dtype: torch.dtype, spared: Callable[[nn.Module], bool]) -> None:
    for module in network.modules():
        if not spared(module):
            convert_module(module, dtype)
