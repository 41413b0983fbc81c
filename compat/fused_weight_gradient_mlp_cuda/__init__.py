"""Apex's extension that adds a weight gradient to a running total."""

from fused_weight_gradient_mlp_cuda._accumulate import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
