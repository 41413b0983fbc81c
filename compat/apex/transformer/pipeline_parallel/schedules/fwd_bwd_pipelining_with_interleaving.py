"""The schedule for several chunks of the model on each rank, which shortens the time that ranks stand idle."""

from __future__ import annotations

from typing import Any, Callable

import torch

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel._transfer import Shape
from apex.transformer.pipeline_parallel.schedules import _stage
from apex.transformer.pipeline_parallel.schedules._steps import FwdStepFunc
from apex.transformer.pipeline_parallel.schedules._timetable import Timetable
from apex.transformer.pipeline_parallel.utils import get_num_microbatches


def require_whole_rounds(ranks: int) -> None:
    count = get_num_microbatches()
    if count % ranks:
        raise RuntimeError(f"Interleaving needs the {count} microbatches to be divisible by the {ranks} stages.")


def _forward_backward_pipelining_with_interleaving(
    forward_step_func: FwdStepFunc,
    batch: Any,
    model: list[torch.nn.Module],
    *,
    forward_only: bool,
    tensor_shape: Shape | None = None,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    deallocate_pipeline_outputs: bool = False,
    sequence_parallel_enabled: bool = False,
    custom_sync_context_handler: Callable[[], Any] | None = None,
    custom_grad_sync_func: Callable[[Any], Any] | None = None,
    custom_param_sync_func: Callable[[Any], Any] | None = None,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    overlap_p2p_comm: bool = False,
    **kwargs: Any,
) -> list[Any]:
    """Chunk c of rank p is stage c * P + p.

    Each chunk's last backward runs outside the context, unless `custom_grad_sync_func` reduces its gradients. Both
    hooks get a chunk's parameters, and are shifted by the rank so that all ranks call them at about the same time.
    """
    _stage.warn_of_deallocation(deallocate_pipeline_outputs)
    ranks, chunks = (
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1,
    )
    if not isinstance(model, list) or len(model) != chunks:
        got = len(model) if isinstance(model, list) else f"a {type(model).__name__}"
        raise RuntimeError(f"With virtual pipeline size {chunks}, model must be a list of as many chunks. Got {got}.")
    if tensor_shape is None:
        raise RuntimeError("A pipeline needs tensor_shape, the shape of what its stages pass on.")
    require_whole_rounds(ranks)
    count = _stage.count_microbatches(batch, forward_only)
    shapes = [_stage.sent_shape(tensor_shape, sequence_parallel_enabled)]
    timetable = Timetable.interleaved(ranks, chunks, count, forward_only)
    options = dtype, grad_scaler, disable_autocast, num_micro_batches_with_partial_activation_checkpoints
    stage = _stage.Stage(timetable, forward_step_func, batch, model, shapes, shapes, *options, overlap_p2p_comm)

    # The hooks that are still to come, by the number of the step that they go with.
    param_syncs = {max((c - 1) * ranks - stage.rank, 0): [c] if c > 1 else [0, 1][:chunks] for c in range(chunks)}
    grad_syncs: dict[int, int] = {}
    with _stage.Suppression(custom_sync_context_handler) as suppression:
        for step in stage.steps():
            if not step.backward and custom_param_sync_func is not None:
                for chunk in param_syncs.get(step.number, ()):
                    custom_param_sync_func(model[chunk].parameters())
            if step.backward and step.microbatch == count - 1:
                grad_syncs[step.number + stage.rank] = step.chunk
                if custom_grad_sync_func is None:
                    with suppression.lifted():
                        stage.run(step)
                    continue
            stage.run(step)
            if step.backward and custom_grad_sync_func is not None and step.number in grad_syncs:
                with suppression.lifted():
                    custom_grad_sync_func(model[grad_syncs.pop(step.number)].parameters())
    if custom_grad_sync_func is not None:
        for chunk in grad_syncs.values():
            custom_grad_sync_func(model[chunk].parameters())
    return stage.losses
