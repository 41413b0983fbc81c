"""Messages between pipeline stages, for clients that write their own schedule.

Forward is towards the next rank, backward towards the previous. Every function takes the keywords of `_communicate`.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex.transformer._device import current_device
from apex.transformer.parallel_state import is_pipeline_first_stage, is_pipeline_last_stage
from apex.transformer.pipeline_parallel._transfer import Shape, Transfer, require_shape


class FutureTensor:
    """A tensor that may still be on its way."""

    def __init__(self, tensor: Tensor, waitfunc: Callable[[], Any] | None) -> None:
        self.tensor, self.waitfunc = tensor, waitfunc

    def get(self) -> Tensor:
        if self.waitfunc is not None:
            self.waitfunc()
            self.waitfunc = None
        return self.tensor


def _communicate(
    tensor_send_next: Tensor | None,
    tensor_send_prev: Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    tensor_shape: Shape | None = None,
    overlap: bool = False,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    batch_p2p_comm: bool = True,
    timers: Any = None,
) -> tuple[Any, Any, list[Transfer] | None]:
    """What comes from the previous and the next rank, and the handles to wait on if the caller overlaps.

    Tensors travel as `dtype`, by default float32. With `async_comm`, those received are `FutureTensor`s.
    The other keywords have no effect.
    """
    if tensor_shape is None and (recv_prev or recv_next):
        raise RuntimeError("Receiving from a pipeline stage needs tensor_shape.")
    to_next, to_previous = ([] if tensor is None else [tensor] for tensor in (tensor_send_next, tensor_send_prev))
    for tensor in to_next + to_previous:
        require_shape(tensor, tensor_shape)
    expected: list[Any] = [[tensor_shape] if wanted else [] for wanted in (recv_prev, recv_next)]
    transfer = Transfer(dtype, current_device(), to_next, to_previous, *expected)

    def result(leaves: list[Tensor]) -> Any:
        return None if not leaves else FutureTensor(leaves[0], transfer.wait) if async_comm else leaves[0]

    receives = recv_prev or recv_next
    if not (overlap or (async_comm and receives)):
        transfer.wait()
    handles = [transfer] if receives or to_next or to_previous else None
    return result(transfer.from_previous), result(transfer.from_next), handles


def recv_forward(tensor_shape: Shape, override_scatter_gather_tensors_in_pipeline: bool = False, **options: Any) -> Any:
    return None if is_pipeline_first_stage() else _communicate(None, None, True, False, tensor_shape, **options)[0]


def recv_backward(tensor_shape: Shape | None = None, **options: Any) -> Any:
    return None if is_pipeline_last_stage() else _communicate(None, None, False, True, tensor_shape, **options)[1]


def send_forward(
    output_tensor: Tensor,
    override_scatter_gather_tensors_in_pipeline: bool = False,
    tensor_shape: Shape | None = None,
    **options: Any,
) -> None:
    if not is_pipeline_last_stage():
        _communicate(output_tensor, None, False, False, tensor_shape, **options)


def send_backward(input_tensor_grad: Tensor, tensor_shape: Shape, **options: Any) -> None:
    if not is_pipeline_first_stage():
        _communicate(None, input_tensor_grad, False, False, tensor_shape, **options)


def send_forward_recv_backward(output_tensor: Tensor, tensor_shape: Shape, **options: Any) -> Any:
    if is_pipeline_last_stage():
        return None
    return _communicate(output_tensor, None, False, True, tensor_shape, **options)[1]


def send_backward_recv_forward(input_tensor_grad: Tensor, tensor_shape: Shape, **options: Any) -> Any:
    if is_pipeline_first_stage():
        return None
    return _communicate(None, input_tensor_grad, True, False, tensor_shape, **options)[0]


# These three run on every stage: the last rank's next is the first.


def send_forward_recv_forward(
    output_tensor: Tensor | None,
    recv_prev: bool,
    tensor_shape: Shape,
    *,
    overlap_p2p_comm: bool = False,
    **options: Any,
) -> Any:
    got, _, handles = _communicate(output_tensor, None, recv_prev, False, tensor_shape, overlap_p2p_comm, **options)
    return (got, handles) if overlap_p2p_comm else got


def send_backward_recv_backward(
    input_tensor_grad: Tensor | None,
    recv_next: bool,
    tensor_shape: Shape,
    *,
    overlap_p2p_comm: bool = False,
    **options: Any,
) -> Any:
    _, got, handles = _communicate(None, input_tensor_grad, False, recv_next, tensor_shape, overlap_p2p_comm, **options)
    return (got, handles) if overlap_p2p_comm else got


def send_forward_backward_recv_forward_backward(
    output_tensor: Tensor | None,
    input_tensor_grad: Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    tensor_shape: Shape,
    *,
    overlap_p2p_comm: bool = False,
    **options: Any,
) -> Any:
    results = _communicate(
        output_tensor, input_tensor_grad, recv_prev, recv_next, tensor_shape, overlap_p2p_comm, **options
    )
    return results if overlap_p2p_comm else results[:2]
