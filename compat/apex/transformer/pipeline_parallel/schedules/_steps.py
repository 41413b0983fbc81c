"""One microbatch's forward and backward on one stage."""

from __future__ import annotations

from typing import Any, Callable, List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor, nn

from apex.transformer import parallel_state
from apex.transformer._device import autocast, device_for
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel.p2p_communication import FutureTensor
from apex.transformer.pipeline_parallel.utils import get_model_type, get_num_microbatches, unwrap_model
from apogee._runtime.tensors import HALVES

Batch = Union[Tensor, FutureTensor, List[Any], Tuple[Any, ...]]
LossFunc = Callable[[Tensor], Any]
FwdStepFunc = Callable[[Optional[Batch], nn.Module], Tuple[Tensor, LossFunc]]


def _arrived(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [item.get() if isinstance(item, FutureTensor) else item for item in items]


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: list[Tensor | None], *outputs: Tensor) -> Tensor:
        ctx.grads = grads
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        grads, ctx.grads[:] = list(ctx.grads), []
        return (None, *grads)


class Graph:
    """The autograd graph behind some outputs. It does not keep their values, which the next stage has."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._grads: list[Tensor | None] = []
        self.root = _Root.apply(self._grads, *outputs)

    def backward(self, grads: Sequence[Tensor]) -> None:
        if self.root.requires_grad:  # a first stage may be frozen
            self._grads[:] = [grad.detach() for grad in grads]
            self.root.backward()


def forward_step(
    forward_step_func: Callable[..., Any],
    batch: Any,
    model: nn.Module,
    input_tensor: Any,
    losses_reduced: list[Any],
    dtype: torch.dtype | None,
    disable_autocast: bool = False,
    checkpoint_activations_micro_batch: bool | None = None,
) -> Any:
    """The stage's output, or on the last stage the microbatch's share of the loss. A list of inputs gives a list."""
    inputs = _arrived(input_tensor)
    unwrap_model(model).set_input_tensor(list(inputs))
    extra = () if checkpoint_activations_micro_batch is None else (checkpoint_activations_micro_batch,)
    with autocast(device_for(model).type, dtype if dtype in HALVES and not disable_autocast else None):
        output, loss_func = forward_step_func(batch, model, *extra)
        if parallel_state.is_pipeline_last_stage():
            loss, reduced = loss_func(output)
            output = loss / get_num_microbatches()
            losses_reduced.append(reduced)
    if get_model_type(model) == ModelType.encoder_and_decoder and parallel_state.is_pipeline_stage_after_split():
        return [output, inputs[-1]]  # every stage of the decoder needs the encoder's output
    return [output] if isinstance(input_tensor, list) else output


def backward_from_loss(loss: Tensor, grad_scaler: Any) -> None:
    (loss if grad_scaler is None else grad_scaler.scale(loss)).backward()


def backward_step(
    input_tensor: Any,
    output_tensor: Any,
    output_tensor_grad: Any,
    model_type: ModelType,
    *,
    grad_scaler: Any = None,
    deallocate_pipeline_outputs: bool = False,
) -> Any:
    """The gradient of the input, or a list for a list. With no gradient for it, the output is the loss."""
    inputs, outputs, grads = _arrived(input_tensor), _arrived(output_tensor), _arrived(output_tensor_grad)
    for x in inputs:
        if x is not None and x.requires_grad:
            x.retain_grad()
    if grads[0] is None:
        backward_from_loss(outputs[0], grad_scaler)
    else:
        pairs = [(output, grad) for output, grad in zip(outputs, grads) if grad is not None]
        Graph([output for output, _ in pairs]).backward([grad for _, grad in pairs])
    found = [None if x is None else x.grad for x in inputs]
    return found if isinstance(input_tensor, list) else found[0]


def free_output_tensor(output_tensors: Any, deallocate_pipeline_outputs: bool = False) -> None:
    """Shrink outputs that have been sent to one element. An input that was passed on is still needed, and stays."""
    if deallocate_pipeline_outputs:
        for output in _arrived(output_tensors):
            if output is not None and not (output.is_leaf and output.requires_grad):
                output.data = output.new_empty(1)


def custom_backward(output: Tensor, grad_output: Tensor | None) -> None:
    """Backward from an output that `free_output_tensor` has shrunk."""
    backward_step(None, output, grad_output, ModelType.encoder_or_decoder)
