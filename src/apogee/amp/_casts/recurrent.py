"""Recurrent layers and cells, which reach their kernels through `torch._VF`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Optional  # noqa: F401  TorchScript looks up the names of `check_input` in this module

import torch
from torch import Tensor
from torch.nn.modules import rnn

from apogee._runtime.casts import switch, thread
from apogee._runtime.versions import TORCH, has_storage, is_compiling
from apogee.amp._casts import table
from apogee.amp._casts.convert import holds, log_cast
from apogee.amp._casts.patching import wrap
from apogee.amp._casts.rules import FLOAT, Function, half_kernel, name_of, standing_for


def wrap_recurrent(undo: ExitStack) -> None:
    for name in table.RECURRENT_LAYERS:
        wrap(undo, torch._VF, name, _half_layer)
    for name in table.RECURRENT_CELLS:
        wrap(undo, torch._VF, name, half_kernel)
    for mode in list(getattr(rnn, "_rnn_impls", ())):
        wrap(undo, rnn._rnn_impls, mode, _half_layer)
    wrap(undo, rnn.RNNBase, "check_input", _accept_either_dtype)


def _accept_either_dtype(check_input: Function) -> Function:
    @standing_for(check_input)
    def wrapper(self: Any, input: Tensor, batch_sizes: Any) -> None:
        if switch.on and not thread.suspended:
            dtype = self._flat_weights[0].dtype
            if {dtype, input.dtype} == {FLOAT, switch.half} and holds([input], input.dtype):
                input = torch.empty(input.shape, dtype=dtype, device="meta")
        check_input(self, input, batch_sizes)

    return wrapper


def _half_layer(fn: Function) -> Function:
    name, general = name_of(fn), half_kernel(fn)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if switch.on and not thread.suspended and not is_compiling() and not torch.jit.is_tracing():
            args = tuple(_cast_buffer(value, name) if _fills_one_buffer(value) else value for value in args)
        return general(*args, **kwargs)

    return wrapper


def _fills_one_buffer(weights: Any) -> bool:
    """Whether these are float32 weights as `flatten_parameters` lays them out for cuDNN."""
    if not (isinstance(weights, list) and len(weights) > 1 and holds(weights, FLOAT)):
        return False
    if not all(type(w) is torch.nn.Parameter and w.dtype is FLOAT and has_storage(w) for w in weights):
        return False
    ordered = sorted(weights, key=Tensor.storage_offset)
    return (
        len({w.data_ptr() - w.storage_offset() * w.element_size() for w in weights}) == 1
        and all(w.is_contiguous() for w in weights)
        and all(a.storage_offset() + a.numel() <= b.storage_offset() for a, b in zip(ordered, ordered[1:]))
    )


def _cast_buffer(weights: list[Tensor], name: str) -> list[Tensor]:
    """Cast the weights into one buffer of the same layout. Given separate ones, cuDNN warns and copies them again."""
    first = weights[0]
    length = first.untyped_storage().nbytes() // first.element_size() if TORCH >= (2, 0) else first.storage().size()
    pieces, places, end = [], {}, 0
    for weight in sorted(weights, key=Tensor.storage_offset):
        start = int(weight.storage_offset())
        if start > end:
            pieces.append(first.new_zeros(start - end))
        places[id(weight)] = len(pieces)
        pieces.append(weight.view(-1))
        end = start + weight.numel()
    pieces.append(first.new_zeros(length - end))  # cuDNN reads biases here even if the layer has none
    log_cast(FLOAT, switch.half, name)
    parts = torch.cat(pieces).to(switch.half).split([piece.numel() for piece in pieces])
    return [parts[places[id(weight)]].view(weight.shape) for weight in weights]
