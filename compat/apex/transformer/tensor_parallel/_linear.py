"""A rank's part of a matrix product. Its backward communicates while it multiplies."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

import fused_weight_gradient_mlp_cuda
from apex.transformer._collectives import start_gather, start_reduce, start_reduce_scatter
from apex.transformer.parallel_state import get_tensor_model_parallel_group
from apex.transformer.tensor_parallel.mappings import _gather_along_first_dim
from apogee._runtime.tensors import HALVES
from apogee._runtime.versions import autocast_dtype


def warn_of_unused(name: str, value: Any) -> None:
    if value is not None:
        warnings.warn(f"{name} has no effect: the dtype of weight.main_grad decides.", stacklevel=3)


def _as_autocast_would(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor.device.type)
    return tensor if dtype is None or tensor.dtype is torch.float64 else tensor.to(dtype)


def _main_grad(weight: Tensor) -> Tensor:
    total = getattr(weight, "main_grad", None)
    if total is None or total.dtype not in (torch.float32, *HALVES):
        raise RuntimeError(
            "gradient_accumulation_fusion needs weight.main_grad in float32, float16 or bfloat16, "
            f"but it is {'missing' if total is None else total.dtype}."
        )
    return total


class LinearWithGradAccumulationAndAsyncCommunication(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gradient_accumulation_fusion: bool,
        async_grad_allreduce: bool,
        sequence_parallel_enabled: bool,
        use_16bit_in_wgrad_accum_fusion: bool | None = None,
    ) -> Tensor:
        warn_of_unused("use_16bit_in_wgrad_accum_fusion", use_16bit_in_wgrad_accum_fusion)
        if async_grad_allreduce and sequence_parallel_enabled:
            raise AssertionError("async_grad_allreduce and sequence_parallel_enabled would both sum the gradient.")
        if sequence_parallel_enabled and input.dim() < 2:
            raise RuntimeError(f"An input of shape {tuple(input.shape)} has no sequence dimension.")
        ctx.parameter = weight if gradient_accumulation_fusion else None  # a cast copy has no main_grad
        ctx.sums, ctx.sequence_parallel = async_grad_allreduce, sequence_parallel_enabled
        x, weight = _as_autocast_would(input), _as_autocast_would(weight)
        # Only this rank's part of the sequence is kept. Backward gathers it again.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y = functional.linear(_gather_along_first_dim(x) if sequence_parallel_enabled else x, weight, bias)
        return y.detach()  # clients write into it, which autograd forbids for a view that a Function made

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        total = _main_grad(ctx.parameter) if needs_dw and ctx.parameter is not None else None
        group = get_tensor_model_parallel_group() if ctx.sums or ctx.sequence_parallel else None
        rows = dy.reshape(dy.shape[:-1].numel(), dy.shape[-1])
        dx = dw = gathered = reduced = None

        if needs_dw and ctx.sequence_parallel:
            gathered = start_gather(x, group)
        if needs_dx:
            dx = rows.mm(weight.to(dy.dtype)).view(*dy.shape[:-1], weight.shape[1])
        if gathered is not None:
            x = gathered()
        if dx is not None and group is not None:
            reduced = start_reduce_scatter(dx, group) if ctx.sequence_parallel else start_reduce(dx, group)
        if needs_dw:
            x = x.to(dy.dtype).reshape(len(rows), weight.shape[1])
            if total is None:
                dw = rows.t().mm(x)
            elif total.dtype is torch.float32:
                fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(x, rows, total)
            else:
                fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp16(x, rows, total)
        db = rows.sum(0) if needs_db else None
        return dx if reduced is None else reduced(), dw, db, None, None, None, None


def linear_with_grad_accumulation_and_async_allreduce(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    async_grad_allreduce: bool,
    sequence_parallel_enabled: bool,
) -> Tensor:
    """input @ weight.T + bias.

    Fusion adds the weight's gradient to `weight.main_grad`, in place of `.grad`. `async_grad_allreduce` sums the
    input's gradient over the tensor group. Sequence parallelism first gathers the input along dimension 0.
    """
    options = gradient_accumulation_fusion, async_grad_allreduce, sequence_parallel_enabled
    if not any(options):
        return functional.linear(input, weight, bias)
    return LinearWithGradAccumulationAndAsyncCommunication.apply(input, weight, bias, *options)
