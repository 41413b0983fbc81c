"""Apex's extension that adds a weight gradient to a running total."""

from apogee.ops.weight_gradient import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
