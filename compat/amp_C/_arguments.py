"""Checks on the arguments of Apex's extension functions. Each raises before anything is written."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.plan import Plan
from apogee._runtime.tensors import FLOATS, is_plain

TensorLists = Sequence[Sequence[Tensor]]


class Call(NamedTuple):
    """The three leading arguments of a multi-tensor function, checked."""

    plan: Plan
    flag: Tensor

    def scalars(self, **values: Any) -> None:
        """Each is a number or a one-element tensor, on the CPU or on the data's device."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                require_tensor(name, value, 1, None if value.device.type == "cpu" else self.flag.device)
            elif not hasattr(value, "__float__"):
                raise TypeError(f"{name} must be a number or a tensor of one element, not {type(value).__name__}.")

    def device_scalars(self, **values: Any) -> None:
        for name, value in values.items():
            require_tensor(name, value, 1, self.flag.device)

    def vectors(self, **values: Any) -> None:
        """Each has one float for each tensor of a list."""
        for name, value in values.items():
            require_tensor(name, value, self.plan.count, self.flag.device, FLOATS)
            if value.dim() != 1:
                raise RuntimeError(f"{name} must have one dimension, but has shape {tuple(value.shape)}.")


def check_call(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    depths: Sequence[int],
    written: Sequence[int] = (),
    sparse: Sequence[int] = (),
    order: Sequence[int] = (),
    counters: bool = False,
) -> Call:
    """`order` rearranges the lists for a job that wants another order. With `counters`, integers are welcome."""
    if chunk_size <= 0:
        raise RuntimeError(f"chunk_size must be positive, not {chunk_size}.")
    if len(tensor_lists) not in depths:
        raise RuntimeError(
            f"tensor_lists.size() != depth: tensor_lists has {len(tensor_lists)} lists, "
            f"and this function takes {' or '.join(map(str, depths))}."
        )
    columns = order or range(len(tensor_lists))
    for column, tensors in enumerate(tensor_lists):
        if len(tensors) != len(tensor_lists[0]):
            raise RuntimeError(
                f"Size mismatch among tensor lists: tensor_lists[{column}] has {len(tensors)} tensors, "
                f"but tensor_lists[0] has {len(tensor_lists[0])}."
            )
    plan = Plan(
        [tensor_lists[column] for column in columns],
        lambda column, row: f"tensor_lists[{columns[column]}][{row}]",
        written=written,
        sparse=sparse,
        integers=counters,
        untracked=True,
    )
    device = plan.layout.sections[0].device if plan.layout.sections else None
    for section in plan.layout.sections:
        if section.device != device:
            raise RuntimeError(
                f"A tensor was not on the same device as the first tensor: tensor_lists[0][{section.rows[0]}] "
                f"is on {section.device}, and tensor_lists[0][0] on {device}."
            )
    require_tensor("noop_flag", noop_flag, None, device, (torch.int32,))
    if noop_flag.numel() == 0 or (noop_flag.is_cuda and not is_plain(noop_flag)):
        raise RuntimeError("noop_flag must be an ordinary dense tensor with at least one element.")
    return Call(plan, noop_flag)


def require_tensor(
    name: str, value: Any, size: int | None, device: torch.device | None, dtypes: Sequence[torch.dtype] = ()
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}.")
    if size is not None and value.numel() != size:
        raise RuntimeError(f"{name} must have {size} element(s), but has shape {tuple(value.shape)}.")
    if device is not None and value.device != device:
        raise RuntimeError(f"{name} ({value.device}) is not on the same device as the data ({device}).")
    if dtypes and value.dtype not in dtypes:
        raise RuntimeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}.")
