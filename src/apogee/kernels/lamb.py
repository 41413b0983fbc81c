"""LAMB in two passes. The second forms the update again instead of reading it from a model-sized buffer."""

from typing import Any, Optional, Sequence

import torch
import triton
import triton.language as tl

from apogee.kernels.moments import advance_moments, direction, moment_args, read_rule
from apogee.kernels.scalars import is_set, scalar
from apogee.kernels.table import Shape, launch, load, locate, store, tile_at
from apogee.kernels.vector_norm import fold_rows
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import GradControl, LambRule, MomentRule, PerTensor
from apogee.runtime.table import TensorTable

MEASURE_SHAPE = Shape(block=1024, warps=4, program_limit=2**15)
SHAPE = Shape(block=1024, warps=4)


@triton.jit
def _clipping(grad_norm, max_grad_norm):
    return tl.where((grad_norm > max_grad_norm) & (max_grad_norm > 0), max_grad_norm / grad_norm, 1.0)


@triton.jit
def _trust_ratio(param_squares, update_squares, decay, ALWAYS_ADAPT: tl.constexpr):
    adapts = (param_squares != 0) & (update_squares != 0)
    if not ALWAYS_ADAPT:
        adapts &= decay != 0
    return tl.where(adapts, tl.sqrt(param_squares) / tl.sqrt(update_squares), 1.0)


@Kernel
def lamb_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    grads, params, exp_avgs, exp_avg_sqs, copies, updates,
    beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride,
    lr_arg, scale_arg, skip_ptr, grad_norm, max_grad_norm, ALWAYS_ADAPT: tl.constexpr, DECOUPLED: tl.constexpr,
    STORE_MOMENTS: tl.constexpr, partials_ptr, squares_ptr,
):  # fmt: skip
    """With `grads`, advance the moments. With `partials_ptr`, measure. With `squares_ptr`, move the parameters."""
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    rule = read_rule(
        beta1, grad_weight, beta2, square_weight, log_beta1, log_beta2, step, eps, decay, decay_stride, row, FLOAT
    )
    scale = scalar(scale_arg, FLOAT) * _clipping(scalar(grad_norm, FLOAT), scalar(max_grad_norm, FLOAT))
    if squares_ptr is not None:
        ratio = _trust_ratio(tl.load(squares_ptr + row), tl.load(squares_ptr + count + row), rule[7], ALWAYS_ADAPT)
        lr = scalar(lr_arg, FLOAT) * ratio
    param_squares, update_squares = tl.zeros((), FLOAT), tl.zeros((), FLOAT)
    if not is_set(skip_ptr):
        for MASKED in tl.static_range(2):
            for index in range(starts[MASKED], stops[MASKED]):
                tile = tile_at(row, size, index, BLOCK, MASKED)
                param = load(params, tile, MASKED, FLOAT)
                exp_avg = load(exp_avgs, tile, MASKED, FLOAT)
                exp_avg_sq = load(exp_avg_sqs, tile, MASKED, FLOAT)
                if grads is not None:
                    grad = load(grads, tile, MASKED, FLOAT) * scale
                    exp_avg, exp_avg_sq = advance_moments(grad, param, exp_avg, exp_avg_sq, rule, DECOUPLED)
                update = direction(param, exp_avg, exp_avg_sq, rule, DECOUPLED)
                if STORE_MOMENTS:
                    store(exp_avgs, tile, exp_avg, MASKED)
                    store(exp_avg_sqs, tile, exp_avg_sq, MASKED)
                if updates is not None:
                    store(updates, tile, update, MASKED)
                if partials_ptr is not None:
                    if MASKED:
                        update = tl.where(tile[3], update, 0.0)  # padding gives 0 / 0 when eps is 0
                    param_squares += tl.sum(param * param)
                    update_squares += tl.sum(update * update)
                if squares_ptr is not None:
                    param -= lr * update
                    store(params, tile, param, MASKED)
                    if copies is not None:
                        store(copies, tile, param, MASKED)
    if partials_ptr is not None:
        tl.store(partials_ptr + tl.program_id(0), param_squares)
        tl.store(partials_ptr + tl.num_programs(0) + tl.program_id(0), update_squares)


def _shared_args(rule: MomentRule, lamb: LambRule, control: GradControl) -> Sequence[Any]:
    return (*moment_args(rule), rule.lr, control.scale, control.skip, *lamb, rule.decoupled)


def _stores_early(table: TensorTable) -> bool:
    """Moments that would lose bits in storage are kept back until the second pass, which reads the gradients too."""
    return table.dtypes[2] is table.dtypes[3] is table.compute_dtype


def _measure(table: TensorTable, args: Sequence[Any], flag: Optional[torch.Tensor]) -> torch.Tensor:
    grid = MEASURE_SHAPE.grid(table)
    partials = torch.empty(2 * grid.programs, dtype=table.compute_dtype, device=table.device)
    launch(lamb_kernel, MEASURE_SHAPE, table, (0, 1, 2, 3, None, None), *args, _stores_early(table), partials, None)
    return fold_rows(table, grid, partials, 2, flag, maximum=False)


def _move(table: TensorTable, args: Sequence[Any], squares: torch.Tensor) -> None:
    early = _stores_early(table)
    launch(lamb_kernel, SHAPE, table, (None if early else 0, 1, 2, 3, 4, None), *args, not early, None, squares)


def update(
    table: TensorTable, rule: MomentRule, lamb: LambRule, control: GradControl, *, flag: Optional[torch.Tensor] = None
) -> None:
    args = _shared_args(rule, lamb, control)
    _move(table, args, _measure(table, args, flag))


def measure(
    table: TensorTable, rule: MomentRule, lamb: LambRule, control: GradControl, *, flag: Optional[torch.Tensor] = None
) -> torch.Tensor:
    return _measure(table, _shared_args(rule, lamb, control), flag).view(2, table.count)


def move(table: TensorTable, rule: MomentRule, lamb: LambRule, control: GradControl, squares: PerTensor) -> None:
    _move(table, _shared_args(rule, lamb, control), squares.values.to(table.compute_dtype))


def write_updates(table: TensorTable, rule: MomentRule, lamb: LambRule) -> None:
    launch(lamb_kernel, SHAPE, table, (0, 1, 2, 3, None, 4), *_shared_args(rule, lamb, GradControl()), True, None, None)
