"""Adam and AdamW."""

import triton.language as tl

from apogee.kernels.moments import advance_moments, direction, moment_args, read_rule
from apogee.kernels.scalars import is_set, scalar
from apogee.kernels.table import Shape, launch, load, locate, store, tile_at
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import GradControl, MomentRule
from apogee.runtime.table import TensorTable

SHAPE = Shape(block=1024, warps=4)


@Kernel
def adam_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    grads, params, exp_avgs, exp_avg_sqs, copies,
    beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride,
    lr_arg, scale_arg, skip_ptr, WRITE_BACK: tl.constexpr, DECOUPLED: tl.constexpr,
):  # fmt: skip
    if is_set(skip_ptr):
        return
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    rule = read_rule(
        beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride, row, FLOAT
    )
    lr, scale = scalar(lr_arg, FLOAT), scalar(scale_arg, FLOAT)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            grad = load(grads, tile, MASKED, FLOAT) * scale
            param = load(params, tile, MASKED, FLOAT)
            exp_avg = load(exp_avgs, tile, MASKED, FLOAT)
            exp_avg_sq = load(exp_avg_sqs, tile, MASKED, FLOAT)
            exp_avg, exp_avg_sq = advance_moments(grad, param, exp_avg, exp_avg_sq, rule, DECOUPLED)
            param -= lr * direction(param, exp_avg, exp_avg_sq, rule, DECOUPLED)
            store(params, tile, param, MASKED)
            store(exp_avgs, tile, exp_avg, MASKED)
            store(exp_avg_sqs, tile, exp_avg_sq, MASKED)
            if copies is not None:
                store(copies, tile, param, MASKED)
            if WRITE_BACK:
                store(grads, tile, grad, MASKED)


def update(table: TensorTable, rule: MomentRule, control: GradControl) -> None:
    launch(adam_kernel, SHAPE, table, range(5), *moment_args(rule), rule.lr, *control, rule.decoupled)
