from __future__ import annotations

from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._collectives import start_gather


def ensure_divisibility(numerator: int, denominator: int) -> None:
    if numerator % denominator:
        raise AssertionError(f"{numerator} is not divisible by {denominator}.")


def divide(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def _share(size: int, what: str) -> int:
    """Each tensor-parallel rank's part of `size`."""
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    if size % ranks:
        raise AssertionError(f"{what} is {size}, which is not divisible by the {ranks} tensor-parallel ranks.")
    return size // ranks


def split_tensor_into_1d_equal_chunks(tensor: Tensor) -> Tensor:
    """A flat view of this tensor-parallel rank's part."""
    length = _share(tensor.numel(), "The number of elements")
    return tensor.reshape(-1).narrow(0, parallel_state.get_tensor_model_parallel_rank() * length, length)


def gather_split_1d_tensor(tensor: Tensor) -> Tensor:
    return start_gather(tensor.detach().reshape(-1), parallel_state.get_tensor_model_parallel_group())()
