"""The collectives on one process group, alike for NCCL and gloo and for every dtype."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from apogee._runtime.versions import TORCH
from apogee.distributed._groups import movable, transport

Finish = Callable[[], Any]  # waits for a collective. Until then it keeps the buffers alive.


def _newest(*names: str) -> Callable[..., Any]:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


class Team:
    """A process group, and the device whose tensors it carries."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.on_gloo = device.type == "cpu" or transport(group, device.type) == "gloo"

    @property
    def root(self) -> int:
        """The global rank of this group's rank 0."""
        if self.group is dist.group.WORLD:
            return 0
        find = dist.get_global_rank if TORCH >= (1, 13) else dist.distributed_c10d._get_global_rank
        return find(self.group, 0)

    def broadcast(self, tensor: Tensor) -> None:
        staged = tensor.to(self.device).contiguous()
        dist.broadcast(movable(staged), self.root, self.group)
        if staged is not tensor:
            tensor.copy_(staged)

    def own_part(self, whole: Tensor) -> Tensor:
        length = whole.numel() // self.size
        return whole.narrow(0, self.rank * length, length)

    def start_gather(self, whole: Tensor) -> Finish:
        """Fill `whole` with every rank's own part of it."""
        whole = movable(whole)
        if self.on_gloo:
            work = dist.all_gather(list(whole.chunk(self.size)), self.own_part(whole), self.group, async_op=True)
        else:
            gather = _newest("all_gather_single", "all_gather_into_tensor", "_all_gather_base")
            work = gather(whole, self.own_part(whole), group=self.group, async_op=True)
        return lambda: (work.wait(), whole)

    def gather(self, part: Tensor) -> Tensor:
        whole = part.new_empty(self.size * part.numel())
        self.own_part(whole).copy_(part)
        self.start_gather(whole)()
        return whole

    def start_reduce_scatter(self, whole: Tensor, part: Tensor, average: bool) -> Finish:
        """Put the sum or the mean of this rank's part of `whole` into `part`. This spoils `whole`."""
        if not self.on_gloo:
            reduce = _newest("reduce_scatter_single", "reduce_scatter_tensor", "_reduce_scatter_base")
            work = reduce(part, whole, op=self._prepare_reduction(whole, average), group=self.group, async_op=True)
            return lambda: (work.wait(), whole)
        # Gloo's own reduce-scatter, where it has one, is an all-reduce and sends twice as much.
        received = torch.empty_like(whole)
        exchange = dist.all_to_all_single(movable(received), movable(whole), group=self.group, async_op=True)

        def finish() -> None:
            exchange.wait()
            total = received.view(self.size, -1).sum(0, dtype=torch.float32)
            part.copy_(total.div_(self.size) if average else total)

        return finish

    def start_reduce(self, tensor: Tensor, average: bool) -> Finish:
        """Replace `tensor` with its sum or its mean over the ranks."""
        staged = tensor.float() if self.on_gloo else tensor  # older gloo cannot add bfloat16
        work = dist.all_reduce(staged, self._prepare_reduction(staged, average), self.group, async_op=True)
        return lambda: (work.wait(), tensor.copy_(staged))

    def _prepare_reduction(self, tensor: Tensor, average: bool) -> Any:
        """The operation to reduce `tensor` with. A mean divides first, so that float16 does not overflow."""
        if average and self.size > 1:
            if not self.on_gloo and TORCH >= (1, 11):
                return dist.ReduceOp.AVG
            tensor.div_(self.size)
        return dist.ReduceOp.SUM
