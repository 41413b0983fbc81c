"""Layers that the first release pickled under names of its own, and that now live under Apex's."""

from pathlib import Path

import torch

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.transducer import TransducerJoint, TransducerLoss
from apex.transformer import AttnMaskType
from support.machine import TORCH


def test_softmax_focal_loss_and_the_transducer_load():
    path = Path(__file__).with_name("moved_layers.pt")
    stored = torch.load(path, **({"weights_only": False} if TORCH >= (1, 13) else {}))
    assert stored["focal_loss"] is focal_loss and stored["softmax"].attn_mask_type is AttnMaskType.causal
    assert (type(stored["joint"]), type(stored["loss"]), stored["joint"].relu) == (
        TransducerJoint,
        TransducerLoss,
        True,
    )
    second_query = stored["softmax"](torch.zeros(1, 8, 32, 32, dtype=torch.bfloat16), None)[0, 0, 1]
    assert second_query[:3].tolist() == [0.5, 0.5, 0]
