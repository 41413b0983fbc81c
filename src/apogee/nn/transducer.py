"""The joint and the loss of a transducer (RNN-T)."""

from __future__ import annotations

from torch import Tensor, nn

from apogee.ops import transducer as loss_ops
from apogee.ops import transducer_joint as joint_ops


class TransducerJoint(nn.Module):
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
        args = joint_ops.arguments(f, g, f_len, g_len, offsets, packed_batch, self.relu, dropout)
        h, blocked = joint_ops.transducer_joint(*args)
        if self.mask_probe is not None and blocked is not None:
            self.mask_probe.append(joint_ops.as_mask(blocked))
        return h


class TransducerLoss(nn.Module):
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
        loss, sums = loss_ops.transducer_loss(
            *loss_ops.arguments(x, label, f_len, y_len, offsets, max_f_len, blank_idx)
        )
        if debug_list is not None and not debug_list:
            debug_list.extend(sums.unbind())
        return loss
