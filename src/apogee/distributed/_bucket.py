"""Gradients of one type, reduced over the ranks in one message."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import TORCH, is_zero_tensor
from apogee.distributed._groups import sum_over_ranks, wire_dtype
from apogee.distributed.flat import split_by_device, split_half_float_double, unflatten

_LARGE = 2**14  # elements


class Recipe(NamedTuple):
    """A gradient becomes after * (the sum over the ranks of before * gradient)."""

    before: float
    after: float
    widen: bool = False  # 16-bit gradients travel in float32
    retain: bool = False  # the gradients end as views of a buffer, which is then the caller's


class Bucket:
    """The buffer holds the gradients, then a mark for each, whose sum tells whether any rank had that gradient."""

    def __init__(self, params: Sequence[Tensor], group: Any) -> None:
        self.params, self._group = params, group
        self._dtype = getattr(params[0], "grad_dtype", None) or params[0].dtype
        self._elements = sum(param.numel() for param in params)
        self._buffer: Tensor | None = None
        self._work: Any = None

    @torch.no_grad()
    def send(self, recipe: Recipe) -> None:
        """Start the reduction. A gradient that this rank lacks counts as zero."""
        grads = [param.grad for param in self.params]
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise TypeError("Sparse gradients cannot be reduced in a flat buffer. Use torch's DistributedDataParallel.")
        self._wait()  # for a backward that failed half way
        self._prepare(compute_dtype([self._dtype]) if recipe.widen else wire_dtype(self._dtype, self._group))
        self._marks.fill_(1)
        for index, grad in enumerate(grads):
            if grad is None:
                self._views[index].zero_()
                self._marks[index].zero_()
        _copy([(view, grad) for view, grad in zip(self._views, grads) if grad is not None])
        if recipe.before != 1:
            self._values.mul_(recipe.before)
        self._work = dist.all_reduce(self._buffer, group=self._group, async_op=True)

    @torch.no_grad()
    def receive(self, recipe: Recipe) -> Tensor | None:
        """Finish the reduction, and return the flat gradients if they are retained."""
        self._wait()
        grads = [param.grad for param in self.params]
        # Only a rank that lacks a gradient has to wait for the GPU.
        anywhere = self._marks.tolist() if any(grad is None for grad in grads) else [True] * len(grads)
        # On a CPU a pass over large tensors costs more than a call for each, so their copies do the scaling.
        in_copies = not recipe.retain and not self._values.is_cuda and self._elements > _LARGE * len(grads)
        if recipe.after != 1 and not in_copies:
            self._values.mul_(recipe.after)
        if recipe.retain:
            flat, self._buffer = self._values.to(self._dtype), None
            for param, view, exists in zip(self.params, unflatten(flat, self.params), anywhere):
                param.grad = view if exists else None
            return flat
        pairs = []
        for param, grad, view, exists in zip(self.params, grads, self._views, anywhere):
            if exists:
                if grad is None or is_zero_tensor(grad):
                    param.grad = grad = torch.empty_like(param, dtype=self._dtype)
                pairs.append((grad, view))
        if in_copies:
            for grad, view in pairs:
                torch.mul(view, recipe.after, out=grad)
        else:
            _copy(pairs)
        return None

    def _prepare(self, dtype: torch.dtype) -> None:
        if self._buffer is None or self._buffer.dtype != dtype:
            self._buffer = self.params[0].new_empty(self._elements + len(self.params), dtype=dtype)
            self._values, self._marks = self._buffer[: self._elements], self._buffer[self._elements :]
            self._views = unflatten(self._values, self.params)

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy the second of each pair into the first: on a GPU in one launch, if all pairs have equal strides."""
    pairs = [pair for pair in pairs if pair[0].numel()]  # an empty tensor spoils the call on older torches
    if pairs and TORCH >= (2, 1):
        targets, sources = zip(*pairs)
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in pairs:
            target.copy_(source)


def buckets_for_existing_gradients(params: Sequence[Tensor], group: Any) -> list[Bucket]:
    """One bucket for each type, of the parameters that have a gradient on some rank."""
    holders = sum_over_ranks([param.grad is not None for param in params], params, group) if params else []
    used = [param for param, ranks in zip(params, holders) if ranks]
    return [Bucket(bucket, group) for alike in split_half_float_double(used) for bucket in split_by_device(alike)]
