"""Adagrad."""

import triton.language as tl

from apogee.kernels.scalars import plus_decay, scalar
from apogee.kernels.table import Shape, launch, load, locate, store, tile_at
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import AdagradRule
from apogee.runtime.table import TensorTable

SHAPE = Shape(block=1024, warps=4)


@Kernel
def adagrad_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    grads, params, sums, lr_arg, eps_arg, decay_arg, DECOUPLED: tl.constexpr,
):  # fmt: skip
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    lr, eps, decay = scalar(lr_arg, FLOAT), scalar(eps_arg, FLOAT), scalar(decay_arg, FLOAT)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            grad = load(grads, tile, MASKED, FLOAT)
            param = load(params, tile, MASKED, FLOAT)
            if not DECOUPLED:
                grad = plus_decay(grad, decay, param)
            squares = load(sums, tile, MASKED, FLOAT) + grad * grad
            change = grad / (tl.sqrt(squares) + eps)
            if DECOUPLED:
                change = plus_decay(change, decay, param)
            store(params, tile, param - lr * change, MASKED)
            store(sums, tile, squares, MASKED)


def update(table: TensorTable, rule: AdagradRule) -> None:
    launch(adagrad_kernel, SHAPE, table, range(3), *rule)
