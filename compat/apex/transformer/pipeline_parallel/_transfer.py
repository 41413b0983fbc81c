"""One batch of messages between a rank and its two neighbours in the pipeline, which closes into a ring."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._collectives import on_gloo
from apogee._runtime.versions import TORCH

Shape = Sequence[int]


def require_shape(tensor: Any, shape: Shape | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"A pipeline stage must pass on one tensor, not a {type(tensor).__name__}.")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise RuntimeError(
            f"Stage {parallel_state.get_pipeline_model_parallel_rank()} would send shape {tuple(tensor.shape)}, "
            f"but by tensor_shape its neighbour expects {tuple(shape)}."
        )


class Transfer:
    """It starts at once. `from_previous` and `from_next` are new leaves, which are filled when `wait` returns."""

    def __init__(
        self,
        dtype: torch.dtype | None,
        device: torch.device,
        to_next: Sequence[Tensor] = (),
        to_previous: Sequence[Tensor] = (),
        from_previous: Sequence[Shape] = (),
        from_next: Sequence[Shape] = (),
    ) -> None:
        dtype = dtype or torch.float32
        self.from_previous, self.from_next = (
            [torch.empty(tuple(shape), dtype=dtype, device=device, requires_grad=True) for shape in shapes]
            for shapes in (from_previous, from_next)
        )
        self._works: list[Any] = []
        self._operations: list[Any] = []  # keeps the buffers alive
        self._copies: list[tuple[Tensor, Tensor]] = []
        if parallel_state.get_pipeline_model_parallel_world_size() == 1:
            self._to_itself([*self.from_previous, *self.from_next], [*to_next, *to_previous])
            return

        group = parallel_state.get_pipeline_model_parallel_group()
        following = parallel_state.get_pipeline_model_parallel_next_rank()
        preceding = parallel_state.get_pipeline_model_parallel_prev_rank()
        wire = torch.device("cpu") if on_gloo(group, device) else device  # gloo sends from host memory only
        # With two stages both neighbours are one rank, so all ranks post activations first and gradients second.
        for sent, receiver, leaves, sender in (
            (to_next, following, self.from_previous, preceding),
            (to_previous, preceding, self.from_next, following),
        ):
            for tensor in sent:
                payload = tensor.detach().to(wire, dtype).contiguous()
                self._operations.append(dist.P2POp(dist.isend, payload, receiver, group))
            for leaf in leaves:
                buffer = leaf.detach() if wire == device else torch.empty_like(leaf, device=wire)
                self._operations.append(dist.P2POp(dist.irecv, buffer, sender, group))
                if wire != device:
                    self._copies.append((leaf, buffer))
        if self._operations:
            self._works = dist.batch_isend_irecv(self._operations)

    def _to_itself(self, leaves: list[Tensor], sent: list[Tensor]) -> None:
        if len(leaves) != len(sent):
            raise RuntimeError(f"A pipeline of one stage cannot send {len(sent)} tensors and receive {len(leaves)}.")
        self._copies = [(leaf, tensor.detach()) for leaf, tensor in zip(leaves, sent)]

    def wait(self) -> None:
        """May be called again, unlike the `wait` of gloo's own handles."""
        while self._works:
            self._works.pop().wait()
        if TORCH < (2, 1) and self._operations and self._operations[0].tensor.is_cuda:
            torch.cuda.synchronize()  # there, the handles of a batch may be done before NCCL has started it
        for leaf, buffer in self._copies:
            leaf.detach().copy_(buffer)
        self._operations, self._copies = [], []
