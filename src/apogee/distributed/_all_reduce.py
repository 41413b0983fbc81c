"""Gradients of one type, averaged over the ranks in one message."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import is_zero_tensor
from apogee.distributed._copies import copy_all
from apogee.distributed._groups import control_device, largest_over_ranks, wire_dtype
from apogee.distributed._schedule import Bucket

_LARGE = 2**14  # elements
_APEX_ORDER = {torch.float16: 0, torch.float32: 1, torch.float64: 2}


class Recipe(NamedTuple):
    """How the ranks' gradients are combined."""

    ranks: int
    average: bool = True
    predivisor: float = 1.0  # the part of the division that comes before the sum
    widen: bool = False  # 16-bit gradients travel in float32
    retain: bool = False  # the gradients end as views of a buffer, which is then the caller's

    def factors(self, wire: torch.dtype) -> tuple[float, float]:
        """What to multiply by before the sum, and after it."""
        divisor = self.predivisor
        if self.average and wire is torch.float16:  # so that no sum overflows. A power of two costs no rounding
            divisor = max(divisor, 2 ** (self.ranks - 1).bit_length())
        return 1 / divisor, divisor / self.ranks if self.average else 1.0


class AllReduce(Bucket):
    """The buffer holds the gradients, then a mark for each, whose sum tells whether any rank had that gradient."""

    def __init__(self, params: Sequence[Tensor], group: Any) -> None:
        self.params, self._group = params, group
        self._dtype = getattr(params[0], "grad_dtype", None) or params[0].dtype
        self._wire = wire_dtype(self._dtype, params[0].device, group)
        self._elements = sum(param.numel() for param in params)
        self._buffer: Tensor | None = None
        self._work: Any = None

    def send(self, recipe: Recipe) -> None:
        """Start the reduction. A gradient that this rank lacks counts as zero."""
        grads = [param.grad for param in self.params]
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise TypeError("Sparse gradients cannot be reduced in a flat buffer. Use torch's DistributedDataParallel.")
        self._prepare(compute_dtype([self._dtype]) if recipe.widen else self._wire)
        self._marks.fill_(1)
        for index, grad in enumerate(grads):
            if grad is None:
                self._views[index].zero_()
                self._marks[index].zero_()
        _copy([(view, grad) for view, grad in zip(self._views, grads) if grad is not None])
        before, _ = recipe.factors(self._values.dtype)
        if before != 1:
            self._values.mul_(before)
        self._work = dist.all_reduce(self._buffer, group=self._group, async_op=True)

    def advance(self) -> None:
        """`receive` waits instead, so that one bucket is written while the next still travels."""

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()

    def receive(self, recipe: Recipe) -> Tensor | None:
        """Finish the reduction, and return the flat gradients if they are retained."""
        self.wait()
        grads, (_, after) = [param.grad for param in self.params], recipe.factors(self._values.dtype)
        # Only a rank that lacks a gradient has to wait for the GPU.
        anywhere = self._marks.tolist() if any(grad is None for grad in grads) else [True] * len(grads)
        # On a CPU a pass over large tensors costs more than a call for each, so their copies do the scaling.
        in_copies = not recipe.retain and not self._values.is_cuda and self._elements > _LARGE * len(grads)
        if after != 1 and not in_copies:
            self._values.mul_(after)
        if recipe.retain:
            flat, self._buffer = self._values.to(self._dtype), None
            for param, view, exists in zip(self.params, _unflatten_dense_tensors(flat, list(self.params)), anywhere):
                param.grad = view if exists else None
            return flat
        pairs: list[tuple[Any, Tensor]] = []
        for param, grad, view, exists in zip(self.params, grads, self._views, anywhere):
            if exists and (grad is None or is_zero_tensor(grad)):
                param.grad = grad = torch.zeros_like(param, dtype=self._dtype)
            if exists:
                pairs.append((grad, view))
        if in_copies:
            for grad, view in pairs:
                torch.mul(view, after, out=grad)
        else:
            _copy(pairs)
        return None

    def _prepare(self, dtype: torch.dtype) -> None:
        if self._buffer is None or self._buffer.dtype != dtype:
            buffer = self.params[0].new_empty(self._elements + len(self.params), dtype=dtype)
            self._values, self._marks = buffer[: self._elements], buffer[self._elements :]
            self._views = _unflatten_dense_tensors(self._values, list(self.params))
            self._buffer = buffer


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    pairs = [pair for pair in pairs if pair[0].numel()]
    if pairs:
        copy_all(*zip(*pairs))


def split_by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """A list for each dtype and device, in Apex's order: float16, float32, float64, then the others."""
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return sorted(kinds.values(), key=lambda alike: _APEX_ORDER.get(alike[0].dtype, len(_APEX_ORDER)))


def buckets_for_existing_gradients(params: Sequence[Tensor], group: Any) -> list[AllReduce]:
    """A collective: one bucket for each kind, of the parameters that have a gradient on some rank."""
    if not params:
        return []
    exists = largest_over_ranks([param.grad is not None for param in params], control_device(params), group)
    return [AllReduce(alike, group) for alike in split_by_kind(p for p, flag in zip(params, exists) if flag)]


@torch.no_grad()
def reduce_existing_gradients(params: Sequence[Tensor], group: Any, recipe: Recipe) -> None:
    buckets = buckets_for_existing_gradients(params, group)
    for bucket in buckets:
        bucket.send(recipe)
    for bucket in buckets:
        bucket.receive(recipe)
