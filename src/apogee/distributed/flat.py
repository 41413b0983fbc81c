"""Collectives on many tensors at once, through one flat buffer for each type."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from apogee._runtime.shards import has_dtensor
from apogee.distributed._groups import require_group, require_same_on_all_ranks, wire_dtype

_APEX_ORDER = {torch.float16: 0, torch.float32: 1, torch.float64: 2}
_BROADCAST_ELEMENTS = 2**24  # bounds the memory that a broadcast of a whole model borrows


def flatten(bucket: Sequence[Tensor]) -> Tensor:
    """The tensors' elements in one vector, each tensor in row-major order."""
    return _flatten_dense_tensors(list(bucket))


def unflatten(coalesced: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `coalesced` with the shapes of `bucket`."""
    return list(_unflatten_dense_tensors(coalesced, list(bucket)))


def split_by_type(tensors: Iterable[Tensor]) -> collections.OrderedDict[str, list[Tensor]]:
    """Lists under the names that `Tensor.type()` gives, in the order of first sight."""
    buckets: collections.OrderedDict[str, list[Tensor]] = collections.OrderedDict()
    for tensor in tensors:
        buckets.setdefault(tensor.type(), []).append(tensor)
    return buckets


def split_half_float_double(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """A list for each type that occurs: float16, float32, float64, then the others."""
    return sorted(split_by_type(tensors).values(), key=lambda alike: _APEX_ORDER.get(alike[0].dtype, len(_APEX_ORDER)))


def split_by_device(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    buckets = collections.defaultdict(list)
    for tensor in tensors:
        buckets[tensor.device].append(tensor)
    return list(buckets.values())


def extract_tensors(maybe_tensor: Any, tensor_list: list[Tensor]) -> None:
    """Append the tensors inside any nesting of iterables, depth first."""
    if isinstance(maybe_tensor, Tensor):
        tensor_list.append(maybe_tensor)
    elif isinstance(maybe_tensor, Iterable) and not isinstance(maybe_tensor, (str, bytes)):
        for item in maybe_tensor.values() if isinstance(maybe_tensor, dict) else maybe_tensor:
            extract_tensors(item, tensor_list)


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run `call(flat, *extra_args)` on each type's concatenation, and write the results back in place.

    A sum by `torch.distributed.all_reduce` becomes a mean over its group, which for integers is rounded down.
    """
    tensors, arguments = list(tensors), tuple(extra_args or ())
    if any(tensor.layout is not torch.strided for tensor in tensors):
        raise TypeError("Sparse tensors cannot be sent in a flat buffer.")
    _refuse_dtensors(tensors)
    divisor = 1
    is_torchs = getattr(call, "__module__", "").startswith("torch.distributed")
    if is_torchs:
        require_group("flat_dist_call")
    if is_torchs and call is dist.all_reduce and (not arguments or arguments[0] == dist.ReduceOp.SUM):
        divisor = dist.get_world_size(*arguments[1:2])
    for alike in split_by_type(tensors).values():
        for bucket in split_by_device(alike):
            _call_flat(bucket, call, arguments, wire_dtype(bucket[0].dtype) if is_torchs else bucket[0].dtype, divisor)


def _refuse_dtensors(tensors: Sequence[Tensor]) -> None:
    if has_dtensor(tensors):
        raise TypeError(
            "DTensors cannot be sent in a flat buffer, since the ranks hold different parts of them. "
            "For data parallelism on such a model, use torch's fully_shard."
        )


@torch.no_grad()
def _call_flat(
    bucket: Sequence[Tensor], call: Callable[..., Any], arguments: Sequence[Any], dtype: torch.dtype, divisor: int
) -> None:
    flat = flatten(bucket).to(dtype, copy=len(bucket) == 1)  # one tensor flattens to a view, which may have gaps
    work = call(flat, *arguments)
    if hasattr(work, "wait"):
        work.wait()
    if divisor > 1:
        flat.div_(divisor, rounding_mode=None if dtype.is_floating_point or dtype.is_complex else "floor")
    for tensor, result in zip(bucket, unflatten(flat, bucket)):
        tensor.copy_(result)


def apply_flat_dist_call(
    bucket: Sequence[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """`flat_dist_call`, under the name that Apex has for tensors of one type."""
    flat_dist_call(bucket, call, extra_args)


def broadcast_parameters(params: Sequence[Tensor]) -> None:
    """Give every rank the values of rank 0, once it is known that all have the same model."""
    _refuse_dtensors(params)
    require_same_on_all_ranks(params, "model's parameters")
    start = elements = 0
    for end, param in enumerate(params, 1):
        elements += param.numel()
        if elements >= _BROADCAST_ELEMENTS or end == len(params):
            flat_dist_call(params[start:end], dist.broadcast, (0,))
            start, elements = end, 0
