"""The optimizer updates of Apex's `amp_C`. `docs/multi_tensor.md` describes them.

`mode` 0 adds the weight decay to the gradient, and 1 adds it to the update.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from amp_C._arguments import Call, TensorLists, check_call
from apogee._multi_tensor import formulas, jobs, lamb
from apogee._multi_tensor.tracing import Cell, PerRow, Rows
from apogee._multi_tensor.update import COPY, Control, Counting, Update
from apogee._multi_tensor.values import Value
from apogee._runtime.tensors import Scalar

_PLAIN = Control()


def _moment_rule(
    call: Call, lr: Scalar, beta1: Scalar, beta2: Scalar, eps: Scalar, step: Scalar, mode: int, bias_correction: int,
    weight_decay: Scalar,
) -> dict[str, Any]:  # fmt: skip
    call.scalars(lr=lr, beta1=beta1, beta2=beta2, eps=eps, step=step, weight_decay=weight_decay)
    switches = dict(bias_correction=bool(bias_correction == 1), decoupled=bool(mode != 0))
    return dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, step=step, **switches)


def _copies(call: Call, states: int) -> tuple[str, ...]:
    return (COPY,) * (len(call.plan.lists) - 2 - states)


def _run(call: Call, update: Update, rule: dict[str, Any], control: Control = _PLAIN) -> None:
    update.prepare(call.plan, rule, control, Counting())()


def multi_tensor_adam(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Scalar, mode: int, bias_correction: int, weight_decay: Scalar,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq]. The flag is neither read nor set."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [4], written=[1, 2, 3])
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    _run(call, Update(formulas.adam, takes_context=True), rule)


def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Tensor, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Tensor, mode: int, bias_correction: int, weight_decay: Scalar, inv_scale: Tensor,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq]. Unscales the gradients in place. A set flag skips everything."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [4], written=range(4))
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    _adam_capturable(call, rule, inv_scale)


def multi_tensor_adam_capturable_master(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Tensor, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Tensor, mode: int, bias_correction: int, weight_decay: Scalar, inv_scale: Tensor,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq, master]: updates the masters, and copies them to the parameters."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [5], written=range(5), order=[0, 4, 2, 3, 1])
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    _adam_capturable(call, rule, inv_scale)


def _adam_capturable(call: Call, rule: dict[str, Any], inv_scale: Tensor) -> None:
    call.device_scalars(step=rule["step"], inv_scale=inv_scale)
    update = Update(formulas.adam, takes_context=True, extras=_copies(call, 2))
    _run(call, update, rule, Control(inv_scale, call.flag, write_back=True))


def multi_tensor_sgd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, weight_decay: Scalar, momentum: Scalar,
    dampening: Scalar, lr: Scalar, nesterov: bool, first_run: bool, wd_after_momentum: bool, scale: Scalar,
) -> None:  # fmt: skip
    """[grad, param, momentum buffer], and optionally copies of the parameters. A set flag skips everything."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3, 4], written=[1, 2, 3], sparse=[0])
    call.scalars(weight_decay=weight_decay, momentum=momentum, dampening=dampening, lr=lr, scale=scale)
    rule = dict(
        lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, step=1 if first_run else None,
        has_momentum=bool(momentum != 0), nesterov=bool(nesterov), decay_after_momentum=bool(wd_after_momentum),
        rounds_step=True,
    )  # fmt: skip
    _run(call, Update(formulas.sgd, takes_context=True, extras=_copies(call, 1)), rule, Control(scale, noop_flag))


def multi_tensor_adagrad(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, eps: Scalar, mode: int,
    weight_decay: Scalar,
) -> None:  # fmt: skip
    """[grad, param, sum of squares]. The flag is neither read nor set."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3], written=[1, 2])
    call.scalars(lr=lr, eps=eps, weight_decay=weight_decay)
    _run(call, Update(formulas.adagrad), dict(lr=lr, eps=eps, weight_decay=weight_decay, decoupled=bool(mode != 0)))


def multi_tensor_novograd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, grad_norms: Tensor, lr: Scalar, beta1: Scalar,
    beta2: Scalar, eps: Scalar, step: Scalar, bias_correction: int, weight_decay: Scalar, grad_averaging: int,
    mode: int, norm_type: int,
) -> None:  # fmt: skip
    """[grad, param, exp_avg]. Updates `grad_norms` too. Sets the flag if a gradient's norm is inf or NaN."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3], written=[1, 2])
    call.vectors(grad_norms=grad_norms)
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    largest, running = bool(norm_type == 0), grad_norms.data.contiguous()
    rule.update(grad_averaging=bool(grad_averaging == 1), largest=largest, starts_at_zero=True, flag=Cell(noop_flag))
    totals = jobs.row_totals(call.plan, noop_flag.device, largest=largest)
    _run(call, Update(formulas.novograd), dict(rule, total=PerRow(totals), running=PerRow(running)))
    if not grad_norms.is_contiguous():
        grad_norms.data.copy_(running)


def multi_tensor_lamb(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Scalar, bias_correction: int, weight_decay: Scalar, grad_averaging: int, mode: int,
    global_grad_norm: Scalar, max_grad_norm: Scalar, use_nvlamb: bool | None = False,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq]. Sets the flag if a parameter's or an update's norm is inf or NaN."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [4], written=[1, 2, 3])
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    _lamb(call, rule, grad_averaging, global_grad_norm, max_grad_norm, use_nvlamb, _PLAIN)


def multi_tensor_lamb_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Tensor, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Tensor, bias_correction: int, weight_decay: Scalar, grad_averaging: int, mode: int,
    global_grad_norm: Tensor, max_grad_norm: Tensor, use_nvlamb: bool | None, found_inf: Tensor, inv_scale: Tensor,
) -> None:  # fmt: skip
    """As `multi_tensor_lamb` on grad * inv_scale, optionally with copies. A flag set on entry skips everything."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [4, 5], written=[1, 2, 3, 4])
    call.device_scalars(step=step, inv_scale=inv_scale)
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    # The call may set the flag itself, which must not stop it halfway.
    control = Control(inv_scale, noop_flag.clone())
    _lamb(call, rule, grad_averaging, global_grad_norm, max_grad_norm, use_nvlamb, control)


def _lamb(
    call: Call, rule: dict[str, Any], grad_averaging: int, norm: Scalar, limit: Scalar, use_nvlamb: bool | None,
    control: Control,
) -> None:  # fmt: skip
    call.scalars(global_grad_norm=norm, max_grad_norm=limit)
    rule.update(
        grad_averaging=bool(grad_averaging == 1), always_adapt=bool(use_nvlamb), grad_norm=norm, max_grad_norm=limit
    )
    for work in (
        lamb.prepare(call.plan, _copies(call, 2), rule, control, Counting(), call.flag) if call.plan.count else ()
    ):
        work()


def _write_updates(
    rows: Rows, beta1: Value, beta2: Value, eps: Value, decay: Value, step: Value, *clipping: Value
) -> None:
    grads, params, exp_avgs, exp_avg_sqs, updates = rows
    rule = lamb.Lamb((beta1, beta2), eps, decay, step + 1, True, True, True, *clipping)
    exp_avg, exp_avg_sq = rule.moments(params.load(), grads.load(), exp_avgs.load(), exp_avg_sqs.load())
    exp_avgs.store(exp_avg)
    exp_avg_sqs.store(exp_avg_sq)
    updates.store(rule.change(params.load(), exp_avg, exp_avg_sq))


def _apply_updates(rows: Rows, param_norm: Value, update_norm: Value, lr: Value, decay: Value, always: bool) -> None:
    params, updates = rows
    params.store(params.load() - lr * lamb.trust_ratio(param_norm, update_norm, decay, always) * updates.load())


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_decay: Tensor, step: Scalar,
    beta1: Scalar, beta2: Scalar, eps: Scalar, global_grad_norm: Scalar, max_global_grad_norm: Scalar,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq, update]: writes the moments and the update. Here `step` counts from 0."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [5], written=[2, 3, 4])
    call.vectors(per_tensor_decay=per_tensor_decay)
    call.scalars(global_grad_norm=global_grad_norm, max_global_grad_norm=max_global_grad_norm)
    call.scalars(beta1=beta1, beta2=beta2, eps=eps, step=step)
    decays = PerRow(per_tensor_decay.contiguous())
    call.plan.run(_write_updates, beta1, beta2, eps, decays, step, global_grad_norm, max_global_grad_norm)


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor, lr: Scalar, weight_decay: Scalar, use_nvlamb: bool | None = False,
) -> None:  # fmt: skip
    """[param, update]: applies the updates, with the trust ratios that the given norms make."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [2], written=[0])
    call.vectors(per_tensor_param_norm=per_tensor_param_norm, per_tensor_update_norm=per_tensor_update_norm)
    call.scalars(lr=lr, weight_decay=weight_decay)
    norms = (PerRow(each.contiguous()) for each in (per_tensor_param_norm, per_tensor_update_norm))
    call.plan.run(_apply_updates, *norms, lr, weight_decay, bool(use_nvlamb))
