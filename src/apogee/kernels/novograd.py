"""NovoGrad."""

import triton.language as tl

from apogee.kernels.moments import moment_args, read_rule
from apogee.kernels.scalars import plus_decay, scalar
from apogee.kernels.table import Shape, launch, load, locate, store, tile_at
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import MomentRule, PerTensor
from apogee.runtime.table import TensorTable

SHAPE = Shape(block=1024, warps=4)


@Kernel
def novograd_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr, grads, params, exp_avgs,
    beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride,
    lr_arg, norms_ptr, DECOUPLED: tl.constexpr,
):  # fmt: skip
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    momentum, weight, _, _, unbias1, unbias2, floor, weight_decay = read_rule(
        beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride, row, FLOAT
    )
    lr = scalar(lr_arg, FLOAT)
    denominator = tl.load(norms_ptr + row).to(FLOAT) * tl.sqrt(unbias2) + floor
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            grad = load(grads, tile, MASKED, FLOAT)
            param = load(params, tile, MASKED, FLOAT)
            exp_avg = momentum * load(exp_avgs, tile, MASKED, FLOAT)
            if DECOUPLED:
                exp_avg += weight * grad
                change = plus_decay(exp_avg * unbias1 / denominator, weight_decay, param)
            else:
                exp_avg += weight * plus_decay(grad / denominator, weight_decay, param)
                change = exp_avg * unbias1
            store(params, tile, param - lr * change, MASKED)
            store(exp_avgs, tile, exp_avg, MASKED)


def update(table: TensorTable, rule: MomentRule, norms: PerTensor) -> None:
    launch(novograd_kernel, SHAPE, table, range(3), *moment_args(rule), rule.lr, norms.values, rule.decoupled)
