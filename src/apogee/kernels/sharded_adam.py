"""What DistributedFusedAdam needs beside `adam.update`."""

from typing import Optional, Union

import torch
import triton
import triton.language as tl

from apogee.kernels import adam, scale
from apogee.kernels.moments import advance_moments, direction, moment_args, read_rule
from apogee.kernels.scalars import is_set, row_scalar, scalar, with_stride
from apogee.kernels.table import launch, load, locate, store, tile_at
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import GradControl, MomentRule, PerTensor, Scalar
from apogee.runtime.table import TensorTable


@triton.jit
def _join_master(weight, remainder):
    bits = weight.to(tl.int32, bitcast=True) + remainder.to(tl.int16, bitcast=True).to(tl.int32)
    master = bits.to(tl.float32, bitcast=True)
    return tl.where(master != master, weight, master)


@triton.jit
def _split_master(master):
    bits = tl.where(master != master, 0x7FC00000, master.to(tl.int32, bitcast=True))
    weight = ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return weight, bits.to(tl.int16).to(tl.float16, bitcast=True)


@Kernel
def remainder_adam_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    grads, weights, exp_avgs, exp_avg_sqs, outputs, remainders,
    beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride,
    lr_arg, scale_arg, DECOUPLED: tl.constexpr,
):  # fmt: skip
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    rule = read_rule(
        beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride, row, FLOAT
    )
    lr, grad_scale = scalar(lr_arg, FLOAT), scalar(scale_arg, FLOAT)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            grad = load(grads, tile, MASKED, FLOAT) * grad_scale
            master = _join_master(load(weights, tile, MASKED, FLOAT), load(remainders, tile, MASKED, tl.float16))
            moments = load(exp_avgs, tile, MASKED, FLOAT), load(exp_avg_sqs, tile, MASKED, FLOAT)
            exp_avg, exp_avg_sq = advance_moments(grad, master, moments[0], moments[1], rule, DECOUPLED)
            weight, remainder = _split_master(master - lr * direction(master, exp_avg, exp_avg_sq, rule, DECOUPLED))
            store(outputs, tile, weight, MASKED)
            store(remainders, tile, remainder, MASKED)
            store(exp_avgs, tile, exp_avg, MASKED)
            store(exp_avg_sqs, tile, exp_avg_sq, MASKED)


def update_with_remainders(table: TensorTable, rule: MomentRule, control: GradControl) -> None:
    assert control.skip is None
    args = (*moment_args(rule), rule.lr, control.scale, rule.decoupled)
    launch(remainder_adam_kernel, adam.SHAPE, table, range(6), *args)


@Kernel
def skippable_copy_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    inputs, outputs, factor_arg, factor_stride, skip_ptr,
):  # fmt: skip
    if is_set(skip_ptr):
        return
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    factor = row_scalar(factor_arg, row * factor_stride, FLOAT)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            store(outputs, tile, load(inputs, tile, MASKED, FLOAT) * factor, MASKED)


def copy(table: TensorTable, factor: Union[Scalar, PerTensor], *, skip: Optional[torch.Tensor] = None) -> None:
    launch(skippable_copy_kernel, scale.SHAPE, table, (0, 1), *with_stride(factor), skip)
