"""The schedule with one forward and one backward in turn, and list forms of the messages between its stages."""

from __future__ import annotations

from typing import Any, Callable, Optional, Sequence

import torch

from apex.transformer import parallel_state
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel import p2p_communication
from apex.transformer.pipeline_parallel._transfer import Shape
from apex.transformer.pipeline_parallel.schedules import _stage
from apex.transformer.pipeline_parallel.schedules._steps import FwdStepFunc
from apex.transformer.pipeline_parallel.schedules._timetable import Timetable
from apex.transformer.pipeline_parallel.utils import get_model_type

Shapes = Sequence[Optional[Shape]]


def get_tensor_shapes(
    rank: int,
    model_type: ModelType,
    *,
    tensor_shape: Shape | None,
    decoder_sequence_length: int | None = None,
    sequence_parallel_enabled: bool = False,
) -> list[tuple[int, ...]]:
    """What stage `rank` sends: its output, and from a decoder the encoder's output too."""
    if tensor_shape is None or len(tensor_shape) != 3:
        raise AssertionError(f"tensor_shape must be (sequence, micro batch, hidden), not {tensor_shape}.")
    shapes = [tensor_shape]
    if model_type == ModelType.encoder_and_decoder and not parallel_state.is_pipeline_stage_before_split(rank):
        if decoder_sequence_length is None:
            raise RuntimeError("A model with an encoder and a decoder needs decoder_sequence_length.")
        shapes.insert(0, (decoder_sequence_length, *tensor_shape[1:]))
    return [_stage.sent_shape(shape, sequence_parallel_enabled) for shape in shapes]


def forward_backward_pipelining_without_interleaving(
    forward_step_func: FwdStepFunc,
    batch: Any,
    model: Any,
    *,
    forward_only: bool,
    tensor_shape: Shape | None = None,
    decoder_sequence_length: int | None = None,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    deallocate_pipeline_outputs: bool = False,
    sequence_parallel_enabled: bool = False,
    custom_sync_context_handler: Callable[[], Any] | None = None,
    custom_grad_sync_func: Callable[[], Any] | None = None,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    **kwargs: Any,
) -> list[Any]:
    """Stage p of P has at most P - p microbatches under way.

    Stage 0 leaves the context before its last backward, with which the reduction can overlap. The other stages are
    done earlier: they leave it at the end, and call `custom_grad_sync_func`.
    """
    _stage.warn_of_deallocation(deallocate_pipeline_outputs)
    module, count = _stage.only_chunk(model), _stage.count_microbatches(batch, forward_only)
    ranks, rank = (
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_rank(),
    )
    model_type, split = get_model_type(module), parallel_state.get_pipeline_model_parallel_split_rank()
    if model_type == ModelType.encoder_and_decoder and ranks > 1 and not split:
        raise RuntimeError(f"An encoder and a decoder need a split rank from 1 to {ranks - 1}, not {split}.")
    # Every rank works out every stage's shapes, so that all of them raise if one is wrong.
    shapes = [
        get_tensor_shapes(
            sender,
            model_type,
            tensor_shape=tensor_shape,
            decoder_sequence_length=decoder_sequence_length,
            sequence_parallel_enabled=sequence_parallel_enabled,
        )
        for sender in range(ranks)
    ]
    timetable = Timetable.plain(ranks, count, forward_only)
    options = dtype, grad_scaler, disable_autocast, num_micro_batches_with_partial_activation_checkpoints
    stage = _stage.Stage(timetable, forward_step_func, batch, [module], shapes[rank - 1], shapes[rank], *options)

    with _stage.Suppression(custom_sync_context_handler) as suppression:
        for step in stage.steps():
            if rank == 0 and step.backward and step.microbatch == count - 1:
                suppression.close()
            stage.run(step)
    if rank != 0 and custom_grad_sync_func is not None and not forward_only:
        custom_grad_sync_func()
    return stage.losses


def _each(function: Callable[..., Any], shapes: Shapes, options: dict[str, Any], *sent: Any) -> list[Any]:
    """One message for each shape that is not None."""
    columns = [tensors if isinstance(tensors, list) else [tensors] for tensors in sent]
    return [
        None if shape is None else function(*tensors, tensor_shape=shape, **options)
        for shape, *tensors in zip(shapes, *columns)
    ]


def recv_forward(tensor_shapes: Shapes, **options: Any) -> list[Any]:
    return _each(p2p_communication.recv_forward, tensor_shapes, options)


def recv_backward(tensor_shapes: Shapes, **options: Any) -> list[Any]:
    return _each(p2p_communication.recv_backward, tensor_shapes, options)


def send_forward(output_tensors: Any, tensor_shapes: Shapes, **options: Any) -> None:
    _each(p2p_communication.send_forward, tensor_shapes, options, output_tensors)


def send_backward(input_tensor_grads: Any, tensor_shapes: Shapes, **options: Any) -> None:
    _each(p2p_communication.send_backward, tensor_shapes, options, input_tensor_grads)


def send_forward_recv_backward(output_tensors: Any, tensor_shapes: Shapes, **options: Any) -> list[Any]:
    return _each(p2p_communication.send_forward_recv_backward, tensor_shapes, options, output_tensors)


def send_backward_recv_forward(input_tensor_grads: Any, tensor_shapes: Shapes, **options: Any) -> list[Any]:
    return _each(p2p_communication.send_backward_recv_forward, tensor_shapes, options, input_tensor_grads)
