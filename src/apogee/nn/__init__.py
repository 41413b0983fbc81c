"""Fused layers."""

from apogee.nn.group_norm import GroupNorm
from apogee.nn.layer_norm import FastLayerNorm, FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm

__all__ = ["FastLayerNorm", "FusedLayerNorm", "FusedRMSNorm", "GroupNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
