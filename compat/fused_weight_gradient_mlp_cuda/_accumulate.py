"""Adding a dense layer's weight gradient to a running total, in place."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from apogee._ops.dense.operands import as_matrix, check_input, check_operand
from apogee._ops.dense.reference import unwrapped
from apogee._runtime.tensors import compute_dtype, is_expanded
from apogee._runtime.versions import TORCH, is_compiling


@functools.lru_cache(maxsize=None)
def _has_widening_product(device: torch.device) -> bool:
    """Whether torch can multiply 16-bit matrices into a float32 one."""
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    return TORCH >= (2, 8) and on_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _accumulate(x: Tensor, grad: Tensor, total: Tensor, dtype: torch.dtype) -> None:
    check_input(x)
    if total.dim() != 2 or total.shape[1] != x.shape[-1]:
        raise RuntimeError(f"d_weight has shape {tuple(total.shape)}, but must be a matrix of {x.shape[-1]} columns.")
    if total.dtype != dtype or total.device != x.device:
        raise RuntimeError(f"d_weight must be {dtype} on {x.device}, not {total.dtype} on {total.device}.")
    if is_expanded(total):
        raise RuntimeError("d_weight cannot be written, because several of its elements share one address.")
    with torch.no_grad():
        x, grad = as_matrix(x), as_matrix(grad) if grad.dim() > 0 else grad
        check_operand("flattened d_output", grad, (x.shape[0], total.shape[0]), x)
        if x.numel() == 0 or grad.numel() == 0:
            return
        wide = compute_dtype([dtype])
        if x.dtype == dtype and (x.is_cuda or dtype == wide) and not is_compiling():
            unwrapped.addmm(total, grad.t(), x, out=total)
        elif not is_compiling() and _has_widening_product(x.device):
            unwrapped.addmm(total, grad.t(), x, out_dtype=dtype, out=total)
        else:
            # Autocast leaves a call with `out` alone.
            summed = total.new_empty(total.shape, dtype=wide)
            unwrapped.addmm(total.to(wide), grad.t().to(wide), x.to(wide), out=summed)
            total.copy_(summed)


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """d_weight += d_output.T @ input, for a float32 total. The product is never rounded to 16 bits."""
    _accumulate(input, d_output, d_weight, compute_dtype([input.dtype]))


def wgrad_gemm_accum_fp16(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """d_weight += d_output.T @ input, for a total in the operands' dtype. cuBLAS may round the product first."""
    _accumulate(input, d_output, d_weight, input.dtype)
