"""Apex's reductions by hand: `Reducer`, and collectives on many tensors through one flat buffer for each type."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

import apex_C
from apogee._runtime import unreduced
from apogee.distributed import DistributedDataParallel, _all_reduce, _groups


def import_flatten_impl() -> None:
    """Apex looks for its extension here. `flatten` needs none."""


def flatten(bucket: Sequence[Tensor]) -> Tensor:
    return apex_C.flatten(bucket)


def unflatten(coalesced: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    return apex_C.unflatten(coalesced, bucket)


def split_by_type(tensors: Iterable[Tensor]) -> collections.OrderedDict[str, list[Tensor]]:
    """Lists under the names that `Tensor.type()` gives, in the order of first sight."""
    buckets: collections.OrderedDict[str, list[Tensor]] = collections.OrderedDict()
    for tensor in tensors:
        buckets.setdefault(tensor.type(), []).append(tensor)
    return buckets


def split_half_float_double(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """A list for each type and device that occurs: float16, float32, float64, then the others."""
    return _all_reduce.split_by_kind(tensors)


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
    _groups.refuse_dtensors(tensors)
    ranks = 1
    is_torchs = getattr(call, "__module__", "").startswith("torch.distributed")
    if is_torchs:
        _groups.require_group("flat_dist_call")
    if is_torchs and call is dist.all_reduce and (not arguments or arguments[0] == dist.ReduceOp.SUM):
        ranks = dist.get_world_size(*arguments[1:2])
    for alike in split_by_type(tensors).values():
        for bucket in _all_reduce.split_by_kind(alike):
            dtype = _groups.wire_dtype(bucket[0].dtype, bucket[0].device) if is_torchs else bucket[0].dtype
            _call_flat(bucket, call, arguments, dtype, ranks)


@torch.no_grad()
def _call_flat(
    bucket: Sequence[Tensor], call: Callable[..., Any], arguments: Sequence[Any], dtype: torch.dtype, ranks: int
) -> None:
    flat = flatten(bucket).to(dtype, copy=len(bucket) == 1)  # one tensor flattens to a view, which may have gaps
    before, _ = _all_reduce.Recipe(ranks).factors(dtype)
    if before != 1:
        flat.mul_(before)
    work = call(flat, *arguments)
    if hasattr(work, "wait"):
        work.wait()
    if not (dtype.is_floating_point or dtype.is_complex) and ranks > 1:
        flat.div_(ranks, rounding_mode="floor")
    elif ranks * before != 1:
        flat.div_(ranks * before)
    for tensor, result in zip(bucket, unflatten(flat, bucket)):
        tensor.copy_(result)


def apply_flat_dist_call(
    bucket: Sequence[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """`flat_dist_call`, under the name that Apex has for tensors of one type."""
    flat_dist_call(bucket, call, extra_args)


class Reducer:
    """Averages a module's gradients, or the tensors in any nesting of iterables, on each call of `reduce`.

    A module first gets the parameters of rank 0. A gradient that some ranks lack counts as zero there.
    """

    def __init__(self, module_or_grads_list: Any) -> None:
        self.module: nn.Module | None = None
        if isinstance(module_or_grads_list, nn.Module):
            _groups.require_group("Reducer")
            self.module = module_or_grads_list
            _groups.broadcast_parameters(list(self.module.parameters()))
        else:
            self.grads: list[Tensor] = []
            extract_tensors(module_or_grads_list, self.grads)

    def reduce(self) -> None:
        _groups.require_group("Reducer")
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
            return
        params = list(self.module.parameters())
        recipe = _all_reduce.Recipe(dist.get_world_size())
        _all_reduce.reduce_existing_gradients(unreduced.holders(params), None, recipe)
        unreduced.reduced(params)
