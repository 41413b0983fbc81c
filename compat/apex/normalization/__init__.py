from apex.normalization.fused_layer_norm import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization.instance_norm import InstanceNorm3dNVFuser

__all__ = ["FusedLayerNorm", "FusedRMSNorm", "InstanceNorm3dNVFuser", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
