"""Calls that launch every kernel of GroupNorm."""

import torch

from apogee.nn.group_norm import GroupNorm
from support.compare import BF16, F32


def launch(device):
    # The second has ragged edges in both directions.
    for channels, dtype, options in [(320, BF16, dict(act="silu")), (72, F32, dict(affine=False))]:
        x = torch.randn(2, 23, 23, channels, device=device, dtype=dtype).movedim(-1, 1).requires_grad_()
        GroupNorm(8, channels, device=device, dtype=dtype, **options)(x).backward(x.detach())
