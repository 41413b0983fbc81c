"""Calls that launch every kernel of the transducer loss."""

import torch

from apogee.nn.transducer import TransducerLoss
from support.compare import BF16, F32


def launch(device):
    f_len, y_len = torch.tensor([[3, 2], [130, 4]], dtype=torch.int32, device=device)
    label = torch.ones(2, 130, dtype=torch.int32, device=device)
    offsets = (f_len * (y_len + 1)).cumsum(0)
    for shape, dtype in [((2, 3, 131, 1024), BF16), ((403, 2500), F32)]:
        x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        TransducerLoss(packed_input=len(shape) == 2)(x, label, f_len, y_len, 0, offsets, 3).sum().backward()
