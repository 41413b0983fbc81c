from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee.nn.transducer import TransducerJoint, TransducerLoss
from apogee.ops import transducer as _loss
from apogee.ops import transducer_joint as _joint


class TransducerJointFunc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, pack_output: bool, relu: bool, dropout: bool,
        batch_offset: Tensor, packed_batch: int, opt: int, fwd_tile_size: int, dropout_prob: float,
        mask_probe: list[Tensor] | None,
    ) -> Tensor:  # fmt: skip
        offsets, probability = batch_offset if pack_output else None, dropout_prob if dropout else None
        args = _joint.arguments(f, g, f_len, g_len, offsets, packed_batch, relu, probability)
        h, blocked = _joint.forward_and_save(ctx, *args)
        if mask_probe is not None and blocked is not None:
            mask_probe.append(_joint.as_mask(blocked))
        return h

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _joint.backward_from_saved(ctx, grads[0]) + (None,) * 11


class TransducerLossFunc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, batch_offset: Tensor, max_f_len: int,
        blank_idx: int, fuse_softmax_backward: bool, debug_list: list[Tensor] | None, opt: int, packed_input: bool,
    ) -> Tensor:  # fmt: skip
        args = _loss.arguments(x, label, f_len, y_len, batch_offset if packed_input else None, max_f_len, blank_idx)
        loss, sums = _loss.forward_and_save(ctx, *args)
        if debug_list is not None and not debug_list:
            debug_list.extend(sums.unbind())
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (_loss.backward_from_saved(ctx, grads[0]),) + (None,) * 10
