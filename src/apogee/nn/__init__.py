"""Fused layers."""

from apogee.nn import functional
from apogee.nn._group_norm import GroupNorm
from apogee.nn._mlp import MLP
from apogee.nn._norms import FusedLayerNorm, FusedRMSNorm
from apogee.nn.softmax import FusedScaleMaskSoftmax
from apogee.nn.transducer import TransducerJoint, TransducerLoss

__all__ = [
    "MLP",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "FusedScaleMaskSoftmax",
    "GroupNorm",
    "TransducerJoint",
    "TransducerLoss",
    "functional",
]
