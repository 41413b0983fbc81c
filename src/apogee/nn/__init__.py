"""Fused layers."""

from apogee.nn import functional
from apogee.nn._group_norm import GroupNorm
from apogee.nn._mlp import MLP
from apogee.nn._norms import FusedLayerNorm, FusedRMSNorm

__all__ = [
    "MLP",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "GroupNorm",
    "functional",
]
