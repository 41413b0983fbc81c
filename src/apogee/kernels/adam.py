"""Adam and AdamW."""

from typing import Optional

import triton
import triton.language as tl

from apogee.kernels.moments import advance_moments, direction, moment_args, read_rule
from apogee.kernels.rounding import dither_args, row_key, store_dithered
from apogee.kernels.scalars import is_set, scalar
from apogee.kernels.table import launch, load, locate, store, tile_at, update_shape
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import Dither, GradControl, MomentRule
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
def adam_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    grads, params, exp_avgs, exp_avg_sqs, copies, remainders,
    beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride,
    lr_arg, scale_arg, skip_ptr, WRITE_BACK: tl.constexpr, DECOUPLED: tl.constexpr, labels_ptr, counter,
):  # fmt: skip
    """`remainders` hold the low 16 bits of bfloat16 `params`, whose new values then go to `copies` alone."""
    if is_set(skip_ptr):
        return
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    rule = read_rule(
        beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride, row, FLOAT
    )
    lr, scale = scalar(lr_arg, FLOAT), scalar(scale_arg, FLOAT)
    key = None if labels_ptr is None else row_key(labels_ptr, counter, row)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            grad = load(grads, tile, MASKED, FLOAT) * scale
            param = load(params, tile, MASKED, FLOAT)
            if remainders is not None:
                param = _join_master(param, load(remainders, tile, MASKED, tl.float16))
            exp_avg = load(exp_avgs, tile, MASKED, FLOAT)
            exp_avg_sq = load(exp_avg_sqs, tile, MASKED, FLOAT)
            exp_avg, exp_avg_sq = advance_moments(grad, param, exp_avg, exp_avg_sq, rule, DECOUPLED)
            param -= lr * direction(param, exp_avg, exp_avg_sq, rule, DECOUPLED)
            if remainders is None:
                store_dithered(params, tile, param, key, 0, MASKED)
            else:
                param, remainder = _split_master(param)
                store(remainders, tile, remainder, MASKED)
            store_dithered(exp_avgs, tile, exp_avg, key, 1, MASKED)
            store_dithered(exp_avg_sqs, tile, exp_avg_sq, key, 2, MASKED)
            if copies is not None:
                store(copies, tile, param, MASKED)
            if WRITE_BACK:
                store(grads, tile, grad, MASKED)


def update(table: TensorTable, rule: MomentRule, control: GradControl, dither: Optional[Dither] = None) -> None:
    args = (*moment_args(rule), rule.lr, *control, rule.decoupled, *dither_args(dither))
    launch(adam_kernel, update_shape(table), table, range(6), *args)
