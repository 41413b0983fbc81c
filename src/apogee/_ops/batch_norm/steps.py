"""The steps of batch norm on one rank: ATen's kernels on a GPU, and the formulas elsewhere."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._ops.batch_norm import reference
from apogee._runtime.tensors import FLOATS, compute_dtype


def check(x: Tensor, channel_last: bool, z: Tensor | None = None, **vectors: Tensor | None) -> None:
    if x.dim() < 2:
        raise ValueError(f"Batch norm needs an input of at least 2 dimensions, not {x.dim()}.")
    if x.dtype not in FLOATS:
        raise TypeError(f"Batch norm needs a floating-point input, not {x.dtype}.")
    if z is not None and z.shape != x.shape:
        raise ValueError(f"Expected a tensor of the input's shape {tuple(x.shape)}, not {tuple(z.shape)}.")
    channels = x.shape[-1 if channel_last else 1]
    for name, vector in vectors.items():
        if vector is not None and vector.shape != (channels,):
            raise RuntimeError(f"The input has {channels} channels, but {name} has shape {tuple(vector.shape)}.")
        if vector is not None and vector.device != x.device:
            raise RuntimeError(f"The input is on {x.device}, but {name} is on {vector.device}.")


def channels_second(x: Tensor, channel_last: bool) -> Tensor:
    return x.flatten(0, -2) if channel_last else x


def vector(x: Tensor, given: Tensor | None, default: float = 0.0) -> Tensor:
    """A vector over the channels of `x`, as the steps below take it."""
    dtype = compute_dtype([x.dtype])
    return x.new_full(x.shape[1:2], default, dtype=dtype) if given is None else given.to(dtype).contiguous()


def add_and_rectify(y: Tensor, z: Tensor | None, relu: bool) -> Tensor:
    y = y if z is None else (y + z).to(y.dtype)
    return y.relu() if relu else y


def statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    if _aten_serves(x):
        return torch.batch_norm_update_stats(_packed(x, x), None, None, 0.0)
    return reference.statistics(x)


def normalize(x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _aten_serves(x):
        return torch.batch_norm_elemt(_packed(x, x), weight, bias, mean, inv_std, 0.0)
    return reference.normalize(x, mean, inv_std, weight, bias)


def gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    if _aten_serves(x):
        return torch.batch_norm_backward_reduce(_packed(grad, x), _packed(x, x), mean, inv_std, weight, *[True] * 3)
    return reference.gradient_sums(grad, x, mean, inv_std, weight)


def input_gradient(grad: Tensor, x: Tensor, *vectors_and_counts: Tensor) -> Tensor:
    """Takes the arguments of its twin in `reference`. The counts are int32."""
    if _aten_serves(x):
        return torch.batch_norm_backward_elemt(_packed(grad, x), _packed(x, x), *vectors_and_counts)
    return reference.input_gradient(grad, x, *vectors_and_counts)


def _aten_serves(x: Tensor) -> bool:
    """These kernels exist only for CUDA, refuse empty batches, and have no derivatives."""
    return x.is_cuda and x.numel() > 0 and not torch.is_grad_enabled()


def _packed(tensor: Tensor, x: Tensor) -> Tensor:
    """`tensor` without gaps, with the dtype and the memory format of `x`."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    layout = last if last and not x.is_contiguous() and x.is_contiguous(memory_format=last) else torch.contiguous_format
    return tensor.to(x.dtype).contiguous(memory_format=layout)
