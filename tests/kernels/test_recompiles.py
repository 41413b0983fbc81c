"""Batch sizes and sequence lengths are arguments of the kernels, so that new ones need no new code."""

import pytest
import torch

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.transducer import TransducerLoss
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.transformer.functional import fused_rope as rope
from apex.transformer.functional import fused_softmax as softmax
from apogee import nn
from support.compare import F16
from support.recorder import recording


def leaf(*shape):
    return torch.zeros(shape, dtype=F16, requires_grad=True)


def labels(*shape, value=0, dtype=torch.int64):
    return torch.full(shape, value, dtype=dtype)


def transducer(batch, length):
    lengths = [labels(batch, value=value, dtype=torch.int32) for value in (length, length // 8)]
    targets = labels(batch, length // 8, value=1, dtype=torch.int32)
    return TransducerLoss()(leaf(batch, length, length // 8 + 1, 24), targets, *lengths, 0)


OPS = {
    "layer_norm": lambda batch, length: nn.FusedLayerNorm(96, dtype=F16)(leaf(batch, length, 96)),
    "rms_norm": lambda batch, length: nn.FusedRMSNorm(96, dtype=F16)(leaf(batch, length, 96)),
    "group_norm": lambda batch, length: nn.GroupNorm(4, 32, dtype=F16)(leaf(batch, length, 3, 32).movedim(-1, 1)),
    "mlp": lambda batch, length: nn.MLP([8, 16]).half()(leaf(batch, length, 8)),
    "cross_entropy": lambda batch, length: SoftmaxCrossEntropyLoss.apply(
        leaf(batch * length, 50), labels(batch * length)
    ),
    "focal_loss": lambda batch, length: focal_loss(
        leaf(batch, length, 8), labels(batch, length), torch.ones(1), 8, 0.25, 2.0
    ),
    "softmax": lambda batch, length: softmax.scaled_upper_triang_masked_softmax(
        leaf(batch, 2, length, length), None, 1.0
    ),
    "rotary": lambda batch, length: rope.fused_apply_rotary_pos_emb(
        leaf(length, batch, 2, 16), torch.ones(length, 1, 1, 16)
    ),
    "transducer": transducer,
}


@pytest.mark.parametrize("name", OPS)
def test_new_sizes_reuse_the_kernels(name):
    def run(batch, length):
        result = OPS[name](batch, length)
        result.backward(torch.ones_like(result))

    with recording() as sources:
        # Softmax has a variant for each power of two that bounds its rows, and for each that divides them, up to 8.
        for length in (65, 66, 68, 72) if name == "softmax" else (72,):
            run(2, length)
        known = len(sources)
        for length in range(73, 129, 5):
            run(2 + length % 7, length)
    assert len(sources) == known > 1
