"""Fused layers."""

from apogee.nn import functional
from apogee.nn._norms import FusedLayerNorm, FusedRMSNorm
from apogee.nn.dense import FusedDense, FusedDenseGeluDense
from apogee.nn.group_norm import GroupNorm
from apogee.nn.mlp import MLP

__all__ = [
    "MLP",
    "FusedDense",
    "FusedDenseGeluDense",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "GroupNorm",
    "functional",
]
