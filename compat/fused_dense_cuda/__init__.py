"""Apex's extension for dense layers."""

from apogee.ops.dense import (
    linear_bias_backward,
    linear_bias_forward,
    linear_gelu_linear_backward,
    linear_gelu_linear_forward,
)
from apogee.ops.weight_gradient import wgrad_gemm_accum_fp32
