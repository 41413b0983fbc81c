from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex import _function
from apex.contrib.transducer import _joint
from apogee._ops import transducer as _loss


def _record_loss(ctx: Any, debug_list: list[Tensor] | None, *given: Any) -> Tensor:
    args = (*_loss.arguments(*given), True)
    if debug_list is not None and not debug_list:
        with torch.no_grad():
            results: Any = _loss.transducer_loss.forward(*args)
        debug_list.extend(results[1].unbind())
    return _loss.transducer_loss.record(ctx, *args)


class TransducerJoint(torch.nn.Module):
    """f[b, t] + g[b, u] for every frame t and position u, with optional ReLU and dropout.

    The result is (B, T, U, H) with -1 beyond the lengths, or with `pack_output` only the cells within them.
    With `probe_mask`, each forward appends its mask to `mask_probe`. `opt` and `fwd_tile_size` have no effect.
    """

    def __init__(
        self,
        pack_output: bool = False,
        relu: bool = False,
        dropout: bool = False,
        opt: int = 1,
        fwd_tile_size: int = 4,
        dropout_prob: float = 0,
        probe_mask: bool = False,
    ) -> None:
        super().__init__()
        if (relu or dropout) and opt != 1:
            raise NotImplementedError(f"relu and dropout need opt=1, not {opt}.")
        self.pack_output, self.relu, self.dropout, self.dropout_prob = pack_output, relu, dropout, dropout_prob
        self.opt, self.fwd_tile_size = opt, fwd_tile_size
        self.mask_probe: list[Tensor] | None = [] if probe_mask and (relu or dropout) else None

    def forward(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        batch_offset: Tensor | None = None,
        packed_batch: int | Tensor = 0,
    ) -> Tensor:
        if self.pack_output and batch_offset is None:
            raise ValueError("pack_output needs batch_offset and packed_batch.")
        offsets = batch_offset if self.pack_output else None
        dropout = self.dropout_prob if self.dropout and self.training else None
        args = _joint.arguments(f, g, f_len, g_len, offsets, packed_batch, self.relu, dropout)
        h, blocked = _joint.transducer_joint(*args)
        if self.mask_probe is not None and blocked is not None:
            self.mask_probe.append(_joint.as_mask(blocked))
        return h


class TransducerLoss(torch.nn.Module):
    """Each sample's negative log-likelihood, from logits of shape (B, T, U, V), or (cells, V) with `packed_input`.

    An empty `debug_list` receives alpha and beta. `fuse_softmax_backward` and `opt` have no effect.
    """

    def __init__(self, fuse_softmax_backward: bool = True, opt: int = 1, packed_input: bool = False) -> None:
        super().__init__()
        self.fuse_softmax_backward, self.opt, self.packed_input = fuse_softmax_backward, opt, packed_input

    def forward(
        self,
        x: Tensor,
        label: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        blank_idx: int,
        batch_offset: Tensor | None = None,
        max_f_len: int | Tensor | None = None,
        debug_list: list[Tensor] | None = None,
    ) -> Tensor:
        if self.packed_input and (batch_offset is None or max_f_len is None):
            raise ValueError("packed_input needs batch_offset and max_f_len.")
        offsets = batch_offset if self.packed_input else None
        return _record_loss(None, debug_list, x, label, f_len, y_len, offsets, max_f_len, blank_idx)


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


class TransducerLossFunc(_function.ApexFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, batch_offset: Tensor, max_f_len: int,
        blank_idx: int, fuse_softmax_backward: bool, debug_list: list[Tensor] | None, opt: int, packed_input: bool,
    ) -> Tensor:  # fmt: skip
        offsets = batch_offset if packed_input else None
        return _record_loss(ctx, debug_list, x, label, f_len, y_len, offsets, max_f_len, blank_idx)
