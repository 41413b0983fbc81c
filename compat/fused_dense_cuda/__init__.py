"""Apex's extension for dense layers."""

from fused_dense_cuda._passes import (
    linear_bias_backward,
    linear_bias_forward,
    linear_gelu_linear_backward,
    linear_gelu_linear_forward,
)
from fused_weight_gradient_mlp_cuda._accumulate import wgrad_gemm_accum_fp32
