from __future__ import annotations

from typing import Any, Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from apex.transformer.pipeline_parallel.schedules._stage import Suppression, count_microbatches, only_chunk
from apex.transformer.pipeline_parallel.schedules._steps import FwdStepFunc, backward_from_loss, forward_step
from apex.transformer.pipeline_parallel.utils import get_kth_microbatch


def forward_backward_no_pipelining(
    forward_step_func: FwdStepFunc,
    batch: Any,
    model: Any,
    *,
    forward_only: bool,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    custom_sync_context_handler: Callable[[], Any] | None = None,
    **kwargs: Any,
) -> list[Any]:
    """Accumulate the microbatches' gradients. Only the last runs outside the context that suppresses reduction."""
    module, count = only_chunk(model), count_microbatches(batch, forward_only)
    if custom_sync_context_handler is None and isinstance(module, DistributedDataParallel):
        custom_sync_context_handler = module.no_sync
    losses: list[Any] = []

    def run(index: int) -> None:
        microbatch = get_kth_microbatch(batch, index)
        loss = forward_step(forward_step_func, microbatch, module, [None], losses, dtype, disable_autocast)[0]
        if not forward_only:
            backward_from_loss(loss, grad_scaler)

    with Suppression(custom_sync_context_handler):
        for index in range(count - 1):
            run(index)
    run(count - 1)
    return losses
