"""Fused layers."""

from apogee.nn.dense import FusedDense, FusedDenseGeluDense
from apogee.nn.group_norm import GroupNorm
from apogee.nn.layer_norm import FastLayerNorm, FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apogee.nn.mlp import MLP
from apogee.nn.softmax import FusedScaleMaskSoftmax
from apogee.nn.transducer import TransducerJoint, TransducerLoss

__all__ = [
    "MLP",
    "FastLayerNorm",
    "FusedDense",
    "FusedDenseGeluDense",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "FusedScaleMaskSoftmax",
    "GroupNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "TransducerJoint",
    "TransducerLoss",
]
