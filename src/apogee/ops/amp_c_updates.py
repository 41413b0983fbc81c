"""The optimizer updates of Apex's `amp_C`. `docs/multi_tensor.md` describes them.

`mode` 0 adds the weight decay to the gradient, and 1 adds it to the update.
"""

from __future__ import annotations

from torch import Tensor

from apogee.ops import novograd
from apogee.ops.arguments import Call, TensorLists, check_call
from apogee.ops.dispatch import scalar_for
from apogee.ops.lamb import update as update_with_lamb
from apogee.portable import adagrad, adam, lamb, sgd
from apogee.portable import scale as scaling
from apogee.runtime.rules import AdagradRule, GradControl, LambRule, MomentRule, PerTensor, Scalar, SgdRule


def _moment_rule(
    call: Call, lr: Scalar, beta1: Scalar, beta2: Scalar, eps: Scalar, step: Scalar, mode: int, bias_correction: int,
    weight_decay: Scalar, grad_averaging: int = 1,
) -> MomentRule:  # fmt: skip
    call.scalars(lr=lr, beta1=beta1, beta2=beta2, eps=eps, step=step, weight_decay=weight_decay)
    switches = (bool(bias_correction == 1), bool(mode != 0), bool(grad_averaging == 1))
    return MomentRule(lr, beta1, beta2, eps, weight_decay, step, *switches)


def multi_tensor_adam(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Scalar, mode: int, bias_correction: int, weight_decay: Scalar,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq]. The flag is neither read nor set."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [4], written=[1, 2, 3])
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    call.plan.run(adam.update, rule, GradControl())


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


def _adam_capturable(call: Call, rule: MomentRule, inv_scale: Tensor) -> None:
    call.device_scalars(step=rule.step, inv_scale=inv_scale)
    call.plan.run(adam.update, rule, GradControl(inv_scale, call.flag, write_back=True))


def multi_tensor_sgd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, weight_decay: Scalar, momentum: Scalar,
    dampening: Scalar, lr: Scalar, nesterov: bool, first_run: bool, wd_after_momentum: bool, scale: Scalar,
) -> None:  # fmt: skip
    """[grad, param, momentum buffer], and optionally copies of the parameters. A set flag skips everything."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3, 4], written=[1, 2, 3], sparse=[0])
    call.scalars(weight_decay=weight_decay, momentum=momentum, dampening=dampening, lr=lr, scale=scale)
    switches = (bool(momentum != 0), bool(nesterov), bool(wd_after_momentum))
    rule = SgdRule(lr, momentum, dampening, weight_decay, float(bool(first_run)), *switches)
    call.plan.run(sgd.update, rule, GradControl(scale, noop_flag))


def multi_tensor_adagrad(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, eps: Scalar, mode: int,
    weight_decay: Scalar,
) -> None:  # fmt: skip
    """[grad, param, sum of squares]. The flag is neither read nor set."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3], written=[1, 2])
    call.scalars(lr=lr, eps=eps, weight_decay=weight_decay)
    call.plan.run(adagrad.update, AdagradRule(lr, eps, weight_decay, bool(mode != 0)))


def multi_tensor_novograd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, grad_norms: Tensor, lr: Scalar, beta1: Scalar,
    beta2: Scalar, eps: Scalar, step: Scalar, bias_correction: int, weight_decay: Scalar, grad_averaging: int,
    mode: int, norm_type: int,
) -> None:  # fmt: skip
    """[grad, param, exp_avg]. Updates `grad_norms` too. Sets the flag if a gradient's norm is inf or NaN."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [3], written=[1, 2])
    call.vectors(grad_norms=grad_norms)
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay, grad_averaging)
    totals = novograd.measure(call.plan, noop_flag.device, norm_type == 0, noop_flag)
    novograd.update(call.plan, rule, grad_norms, totals, norm_type == 0)


def multi_tensor_lamb(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Scalar, bias_correction: int, weight_decay: Scalar, grad_averaging: int, mode: int,
    global_grad_norm: Scalar, max_grad_norm: Scalar, use_nvlamb: bool | None = False,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq]. Sets the flag if a parameter's or an update's norm is inf or NaN."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [4], written=[1, 2, 3])
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay, grad_averaging)
    _lamb(call, rule, LambRule(global_grad_norm, max_grad_norm, bool(use_nvlamb)), GradControl())


def multi_tensor_lamb_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Tensor, beta1: Scalar, beta2: Scalar,
    eps: Scalar, step: Tensor, bias_correction: int, weight_decay: Scalar, grad_averaging: int, mode: int,
    global_grad_norm: Tensor, max_grad_norm: Tensor, use_nvlamb: bool | None, found_inf: Tensor, inv_scale: Tensor,
) -> None:  # fmt: skip
    """As `multi_tensor_lamb` on grad * inv_scale, optionally with copies. A flag set on entry skips everything."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [4, 5], written=[1, 2, 3, 4])
    call.device_scalars(step=step, inv_scale=inv_scale)
    rule = _moment_rule(call, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay, grad_averaging)
    # The call may set the flag itself, which must not stop it halfway.
    control = GradControl(inv_scale, noop_flag.clone())
    _lamb(call, rule, LambRule(global_grad_norm, max_grad_norm, bool(use_nvlamb)), control)


def _lamb(call: Call, rule: MomentRule, clipping: LambRule, control: GradControl) -> None:
    call.scalars(global_grad_norm=clipping.grad_norm, max_grad_norm=clipping.max_grad_norm)
    update_with_lamb(call.plan, rule, clipping, control, call.flag)


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_decay: Tensor, step: Scalar,
    beta1: Scalar, beta2: Scalar, eps: Scalar, global_grad_norm: Scalar, max_global_grad_norm: Scalar,
) -> None:  # fmt: skip
    """[grad, param, exp_avg, exp_avg_sq, update]: writes the moments and the update. Here `step` counts from 0."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [5], written=[2, 3, 4])
    call.vectors(per_tensor_decay=per_tensor_decay)
    call.scalars(global_grad_norm=global_grad_norm, max_global_grad_norm=max_global_grad_norm)
    rule = _moment_rule(call, 0.0, beta1, beta2, eps, step + 1, 1, 1, 0.0)
    rule = rule._replace(weight_decay=PerTensor(per_tensor_decay))
    call.plan.run(lamb.write_updates, rule, LambRule(global_grad_norm, max_global_grad_norm))


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor, lr: Scalar, weight_decay: Scalar, use_nvlamb: bool | None = False,
) -> None:  # fmt: skip
    """[param, update]: applies the updates, with the trust ratios that the given norms make."""
    call = check_call(chunk_size, noop_flag, tensor_lists, [2], written=[0])
    call.vectors(per_tensor_param_norm=per_tensor_param_norm, per_tensor_update_norm=per_tensor_update_norm)
    call.scalars(lr=lr, weight_decay=weight_decay)
    rate, decay = (scalar_for(value, noop_flag.device, kernel=False) for value in (lr, weight_decay))
    ratios = lamb.trust_ratios(per_tensor_param_norm, per_tensor_update_norm, decay, bool(use_nvlamb))
    call.plan.run(scaling.axpby, 1.0, PerTensor(ratios * -rate))
