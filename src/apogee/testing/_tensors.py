"""Tensors of any dtype as vectors of real float64 numbers. A complex entry is two of them."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def named_tensors(args: Sequence[Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in `args` and in its lists and tuples. "1.0" names the first item of the second argument."""
    for position, arg in enumerate(args):
        if isinstance(arg, Tensor):
            yield f"{prefix}{position}", arg
        elif type(arg) in (tuple, list):
            yield from named_tensors(arg, f"{prefix}{position}.")


def replaced(value: Any, substitutes: dict[int, Tensor]) -> Any:
    """`value` with other tensors in place of those whose ids are listed."""
    if type(value) in (tuple, list):
        return type(value)([replaced(item, substitutes) for item in value])
    return substitutes.get(id(value), value)


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def roundoff(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps


def real_count(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def as_reals(tensor: Tensor) -> Tensor:
    """May share memory with `tensor`."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1).double()


def joined(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([as_reals(tensor).to(device) for tensor in tensors])


def from_reals(reals: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        reals = torch.complex(reals[0::2], reals[1::2])
    return reals.reshape(like.shape).to(like.device, like.dtype)


def unravel(position: int, tensor: Tensor) -> tuple[tuple[int, ...], bool]:
    """The index of a real number in `tensor`, and whether it is an imaginary part."""
    position, imaginary = divmod(position, 2 if tensor.is_complex() else 1)
    index = []
    for size in reversed(tensor.shape):
        position, remainder = divmod(position, size)
        index.append(remainder)
    return tuple(reversed(index)), bool(imaginary)


def largest(values: Tensor) -> float:
    """The largest finite magnitude."""
    return float(values.abs().nan_to_num_(0.0, 0.0, 0.0).max()) if values.numel() else 0.0


def random_source(device: torch.device, seed: int) -> Callable[[int], Tensor]:
    """Draws numbers of either sign and a size from 0.5 to 1, without touching torch's own generator."""
    generator = torch.Generator(device).manual_seed(0x5EED00 + seed)

    def draw(count: int) -> Tensor:
        values = torch.empty(count, device=device).uniform_(-0.5, 0.5, generator=generator)
        return values.add_(torch.full_like(values, 0.5).copysign_(values)).double()

    return draw
