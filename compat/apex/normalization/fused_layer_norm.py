from __future__ import annotations

from apex.normalization._functions import (
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    manual_rms_norm,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
)
from apex.normalization._mixed import MixedFusedLayerNorm, MixedFusedRMSNorm
from apogee._runtime.versions import HAS_CUSTOM_OPS
from apogee.nn import FusedLayerNorm, FusedRMSNorm

if HAS_CUSTOM_OPS:
    from apex.normalization._operators import (
        fused_layer_norm_affine_bwd,
        fused_layer_norm_affine_fwd,
        fused_layer_norm_bwd,
        fused_layer_norm_fwd,
        fused_rms_norm_affine_bwd,
        fused_rms_norm_affine_fwd,
        fused_rms_norm_bwd,
        fused_rms_norm_fwd,
    )


def supports_custom_op() -> bool:
    return HAS_CUSTOM_OPS
