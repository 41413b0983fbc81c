"""Calls that launch every kernel of softmax and of rotary embedding."""

import torch

from apogee.nn import rope, softmax
from support.compare import BF16, F16


def launch(device):
    x = torch.randn(1, 1, 1032, 1032, device=device, dtype=BF16, requires_grad=True)
    softmax.scaled_upper_triang_masked_softmax(x, None, 0.5).backward(x.detach())
    x = torch.randn(1, 2, 3, 16392, device=device, dtype=F16, requires_grad=True)  # too long for one tile
    softmax.scaled_masked_softmax(x, x[:, :1] > 0, 0.5).backward(x.detach())
    freqs = torch.randn(5, 1, 1, 128, device=device)
    rope.fused_apply_rotary_pos_emb(torch.randn(5, 2, 9, 128, device=device, dtype=BF16), freqs)
    # On a GPU the second sequence is longer than the table. The last token is in no sequence.
    bounds = torch.tensor([0, 2, 7 if device.type == "cpu" else 9], device=device, dtype=torch.int32)
    rope.fused_apply_rotary_pos_emb_thd(torch.randn(10, 3, 80, device=device, dtype=F16), bounds, freqs[..., :48])
