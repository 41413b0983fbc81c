"""Data parallelism: every rank holds the whole model, and the ranks average their gradients."""

from __future__ import annotations

import contextlib
import copy
import math
from typing import Any, Iterable, Iterator, Sequence

import torch.distributed as dist
from torch import Tensor, nn

from apogee._runtime.callers import is_torchs_checkpointing
from apogee.distributed._groups import (
    Lease,
    broadcast_parameters,
    control_device,
    lease_private_groups,
    require_group,
    transport,
)
from apogee.distributed._synchronizer import Synchronizer, nvtx_range


class DistributedDataParallel(nn.Module):
    """Copies rank 0's parameters to all ranks, and averages the gradients while each backward runs.

    A gradient that some ranks lack counts as zero there, and one that all lack stays None. Buffers are never sent.
    Unlike torch's class it needs no option for unused parameters, and unlike Apex's it does not hang on them.

    Args:
        message_size: a bucket of gradients is sent once it has this many elements.
        delay_allreduce: send nothing before the end of the backward.
        shared_param: refused, as by Apex. Shared parameters need no option.
        allreduce_trigger_params: a bucket is sent when one of these gets its gradient, whatever its size.
        retain_allreduce_buffers: leave the gradients as views of the flat tensors in `allreduce_buffers`.
        allreduce_always_fp32: scale and sum 16-bit gradients in float32.
        num_allreduce_streams: how many process groups the buckets rotate over. NCCL gives each its own stream.
        allreduce_communicators: `(groups, streams)`, to rotate over these groups. The streams are not needed.
        gradient_average: False leaves the sum over the ranks, divided by `gradient_predivide_factor`.
        gradient_predivide_factor: the part of the division that comes before the sum.
        gradient_average_split_factor: ignored, as by Apex.
        prof: mark the forward and the end of the backward with NVTX ranges.

    Example:
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> model = DistributedDataParallel(torch.nn.Linear(2, 1))
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> model.module.weight.grad
        tensor([[3., 4.]])
        >>> dist.destroy_process_group()
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Iterable[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: tuple[Sequence[Any], Sequence[Any]] | None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if shared_param is not None:
            raise ValueError("shared_param is no longer an option: shared parameters work without it.")
        require_group("DistributedDataParallel")
        self.module = module
        self.world_size = float(dist.get_world_size())
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce
        self.allreduce_trigger_params = None if allreduce_trigger_params is None else list(allreduce_trigger_params)
        self.retain_allreduce_buffers = retain_allreduce_buffers
        self.allreduce_always_fp32 = allreduce_always_fp32
        self.num_allreduce_streams = num_allreduce_streams
        self.allreduce_communicators = allreduce_communicators
        self.gradient_average = gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self.prof = prof
        self.needs_refresh = True
        self.allreduce_buffers: list[Tensor] = []
        self._disable_allreduce = False

        params = list(module.parameters())
        self._check_options(params)
        broadcast_parameters(params)
        if allreduce_communicators is not None:
            lease = Lease(allreduce_communicators[0])
        elif delay_allreduce:
            lease = Lease([None])
        else:
            lease = lease_private_groups(num_allreduce_streams, control_device(params))
        self._synchronizer = Synchronizer(self, lease)

    def _check_options(self, params: Sequence[Tensor]) -> None:
        streams, triggers = self.num_allreduce_streams, self.allreduce_trigger_params
        if streams < 1:
            raise ValueError(f"num_allreduce_streams must be at least 1, not {streams}.")
        if self.delay_allreduce and (streams > 1 or triggers is not None):
            raise ValueError("delay_allreduce excludes allreduce_trigger_params and num_allreduce_streams > 1.")
        if not set(map(id, triggers or ())) <= set(map(id, params)):
            raise ValueError("allreduce_trigger_params has a tensor that is no parameter of the module.")
        if not 0 < self.gradient_predivide_factor < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive, not {self.gradient_predivide_factor}.")
        if self.allreduce_communicators is not None:
            if streams == 1 or [len(each) for each in self.allreduce_communicators] != [streams, streams]:
                raise AssertionError("allreduce_communicators needs num_allreduce_streams > 1 groups and streams.")
            if any(dist.get_world_size(group) != self.world_size for group in self.allreduce_communicators[0]):
                raise ValueError("Each group of allreduce_communicators must have all ranks.")
        if transport(None, "cpu") is None and any(param.device.type == "cpu" for param in params):
            raise AssertionError("NCCL sends only CUDA tensors. Move the model to the GPU before wrapping it.")

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        with nvtx_range(self.prof, "DistributedDataParallel.forward"):
            outputs = self.module(*inputs, **kwargs)
        self._synchronizer.after_forward(outputs)
        return outputs

    def disable_allreduce(self) -> None:
        """Let gradients accumulate on each rank. The first backward after `enable_allreduce` reduces the totals."""
        self._disable_allreduce = True

    def enable_allreduce(self) -> None:
        self._disable_allreduce = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """`disable_allreduce` for a block. What counts is where the backward runs, not the forward."""
        before, self._disable_allreduce = self._disable_allreduce, True
        try:
            yield
        finally:
            self._disable_allreduce = before

    def allreduce_fallback(self) -> None:
        """Reduce the existing gradients now. A rank with no loss can call it in place of the others' backward."""
        self._synchronizer.reduce_by_hand()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """Torch's distributed checkpoints leave "module." out of their keys only for instances of its own wrapper."""
        return nn.parallel.DistributedDataParallel if is_torchs_checkpointing(depth=2) else type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in ("_synchronizer", "_compiled_call_impl")}
        return {**state, "allreduce_communicators": None, "allreduce_buffers": [], "needs_refresh": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Making a group takes all ranks, and one rank may load alone. So a loaded wrapper uses the default group."""
        super().__setstate__(state)
        self._synchronizer = Synchronizer(self, Lease([None]))

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedDataParallel:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.allreduce_communicators, twin._synchronizer.lease = self.allreduce_communicators, self._synchronizer.lease
        return twin
