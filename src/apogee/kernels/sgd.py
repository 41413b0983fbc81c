"""SGD with momentum."""

from typing import Optional

import triton.language as tl

from apogee.kernels.rounding import dither_args, row_key, store_dithered
from apogee.kernels.scalars import is_set, plus_decay, scalar
from apogee.kernels.table import launch, load, locate, rounded, store, tile_at, update_shape
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import Dither, GradControl, SgdRule
from apogee.runtime.table import TensorTable


@Kernel
def sgd_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    grads, params, buffers, copies, lr_arg, momentum_arg, grad_weight_arg, decay_arg, first_run_arg,
    scale_arg, skip_ptr, labels_ptr, counter, NESTEROV: tl.constexpr, DECAY_AFTER_MOMENTUM: tl.constexpr,
):  # fmt: skip
    if is_set(skip_ptr):
        return
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    lr, scale, decay = scalar(lr_arg, FLOAT), scalar(scale_arg, FLOAT), scalar(decay_arg, FLOAT)
    momentum, grad_weight = scalar(momentum_arg, FLOAT), scalar(grad_weight_arg, FLOAT)
    first_run = scalar(first_run_arg, FLOAT) != 0
    key = None if labels_ptr is None else row_key(labels_ptr, counter, row)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            change = load(grads, tile, MASKED, FLOAT) * scale
            param = load(params, tile, MASKED, FLOAT)
            if not DECAY_AFTER_MOMENTUM:
                change = plus_decay(change, decay, param)
            if buffers is not None:
                buffer = momentum * load(buffers, tile, MASKED, FLOAT) + grad_weight * change
                buffer = tl.where(first_run, change, buffer)
                store_dithered(buffers, tile, buffer, key, 1, MASKED)
                change = change + momentum * buffer if NESTEROV else buffer
            if DECAY_AFTER_MOMENTUM:
                change = plus_decay(change, decay, param)
            change *= lr
            if params.dtype.element_ty == tl.float16:
                change = rounded(change, params)  # as Apex does; float16 runs drift from torch's otherwise
            param -= change
            store_dithered(params, tile, param, key, 0, MASKED)
            if copies is not None:
                store(copies, tile, param, MASKED)


def update(table: TensorTable, rule: SgdRule, control: GradControl, dither: Optional[Dither] = None) -> None:
    slots = (0, 1, 2 if rule.has_momentum else None, 3)
    scalars = (rule.lr, rule.momentum, 1 - rule.dampening, rule.weight_decay, rule.first_run, control.scale)
    switches = (rule.nesterov, rule.decay_after_momentum)
    launch(sgd_kernel, update_shape(table), table, slots, *scalars, control.skip, *dither_args(dither), *switches)
