"""Each optimizer's mathematics, once. `update.Update` says how they are called.

A sum starts with the tensor that it replaces, so that the portable path can work in place.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor.graph import Level
from apogee._multi_tensor.tracing import Input
from apogee._multi_tensor.update import Context
from apogee._multi_tensor.values import Value, where
from apogee._runtime import versions

Betas = Sequence[Value]


def plus_decay(value: Value, weight_decay: Value, param: Value) -> Value:
    """A decay of zero adds nothing even to an infinite parameter, such as a mask."""
    return where(weight_decay != 0, value + weight_decay * param, value)


def correction(beta: Value, step: Value, bias_correction: bool) -> Any:
    return 1 - beta**step if bias_correction else 1.0


def advance_moments(grad: Value, exp_avg: Value, exp_avg_sq: Value, betas: Betas, averaging: bool = True) -> Betas:
    beta1, beta2 = betas
    first = beta1 * exp_avg + ((1 - beta1) * grad if averaging else grad)
    return first, beta2 * exp_avg_sq + (1 - beta2) * (grad * grad)


def adam_direction(exp_avg: Value, exp_avg_sq: Value, betas: Betas, eps: Value, step: Value, corrects: bool) -> Any:
    """(m / c1) / (sqrt(v / c2) + eps), as a tensor and a scalar factor."""
    root = correction(betas[1], step, corrects) ** 0.5
    return exp_avg / (exp_avg_sq.sqrt() + eps * root), root / correction(betas[0], step, corrects)


def adam(
    param: Value, grad: Value, exp_avg: Value, exp_avg_sq: Value, *largest_sq: Value, lr: Value, betas: Betas,
    eps: Value, weight_decay: Value, step: Value, bias_correction: bool, decoupled: bool, context: Context,
) -> Sequence[Value]:  # fmt: skip
    """With a third state, AMSGrad."""
    if bias_correction and _aten_has_adam(context, lr, [*betas, eps, weight_decay]):
        changed = (param, exp_avg, exp_avg_sq, *largest_sq)
        return context.rows.call_torch(_ATEN_ADAM[decoupled], changed, grad, step, lr, *betas, eps, weight_decay)
    if decoupled:
        param = param * (1 - lr * weight_decay)
    else:
        grad = plus_decay(grad, weight_decay, param)
    exp_avg, exp_avg_sq = advance_moments(grad, exp_avg, exp_avg_sq, betas)
    largest_sq = tuple(each.maximum(exp_avg_sq) for each in largest_sq)
    direction, factor = adam_direction(exp_avg, (*largest_sq, exp_avg_sq)[0], betas, eps, step, bias_correction)
    return (param - lr * factor * direction, exp_avg, exp_avg_sq, *largest_sq)


def _aten_has_adam(context: Context, lr: Value, others: Sequence[Value]) -> bool:
    rows = context.rows
    on_host = [not isinstance(each, Value) or each.node.level is Level.HOST for each in (lr, *others)]
    takes_rate, numbers = on_host[0] or (rows.path == "cuda" and rows.real is torch.float32), all(on_host[1:])
    return versions.TORCH >= (2, 4) and rows.path in ("cpu", "cuda") and takes_rate and numbers


def _aten_adam(name: str, params: list[Tensor], *operands: Any) -> None:
    """Torch's own fused Adam: one pass over the memory instead of eight."""
    exp_avgs, exp_avg_sqs, *largest_sqs, grads, step, lr, beta1, beta2, eps, weight_decay, skip = operands
    if not isinstance(step, list):
        step = [torch.zeros((), dtype=torch.float32, device=params[0].device).add_(step)] * len(params)
    elif step[0].dtype is not torch.float32:
        step = list(torch.stack(step).float())
    getattr(torch, name)(
        params, grads, exp_avgs, exp_avg_sqs, largest_sqs[0] if largest_sqs else [], step,
        lr=lr, beta1=beta1, beta2=beta2, weight_decay=float(weight_decay), eps=eps,
        amsgrad=bool(largest_sqs), maximize=False, found_inf=None if skip is None else skip.float(),
    )  # fmt: skip


_ATEN_ADAM = {
    False: functools.partial(_aten_adam, "_fused_adam_"),
    True: functools.partial(_aten_adam, "_fused_adamw_"),
}


def sgd(
    param: Value, grad: Value, *buffers: Value, lr: Value, momentum: Value, dampening: Value, weight_decay: Value,
    has_momentum: bool, nesterov: bool, decay_after_momentum: bool, rounds_step: bool, context: Context,
    step: Any = None,
) -> Sequence[Value]:  # fmt: skip
    """Without `step`, the buffer is not new, or is zero and has no dampening."""
    change = grad if decay_after_momentum else plus_decay(grad, weight_decay, param)
    if has_momentum:
        is_first = step is not None and step == 1
        kept = where(is_first, 0.0, buffers[0] * momentum)
        buffers = (kept + where(is_first, 1.0, 1 - dampening) * change,)
        change = buffers[0] * momentum + change if nesterov else buffers[0]
    if decay_after_momentum:
        change = plus_decay(change, weight_decay, param)
    if rounds_step and context.weight_dtype is torch.float16:  # as Apex does; runs drift from torch's otherwise
        return (param - (lr * change).rounded(torch.float16), *buffers)
    return (param - lr * change, *buffers)


def adagrad(
    param: Value, grad: Value, squares: Value, *, lr: Value, eps: Value, weight_decay: Value, decoupled: bool
) -> Sequence[Value]:
    if decoupled:
        param = param * (1 - lr * weight_decay)
    else:
        grad = plus_decay(grad, weight_decay, param)
    squares = squares + grad * grad
    return param - lr * (grad / (squares.sqrt() + eps)), squares


def novograd(
    param: Value, grad: Value, exp_avg: Value, *, lr: Value, betas: Betas, eps: Value, weight_decay: Value, step: Value,
    bias_correction: bool, decoupled: bool, grad_averaging: bool, largest: bool, starts_at_zero: bool, total: Value,
    running: Input, flag: Input | None,
) -> Sequence[Value]:  # fmt: skip
    """`total` is the gradient's largest magnitude or its sum of squares. A negative `running` norm is yet to start."""
    beta1, beta2 = betas
    before = where(running < 0, 0.0 if starts_at_zero else total, running if largest else running * running)
    blend = beta2 * before + (1 - beta2) * total
    norm = blend if largest else blend.sqrt()
    running.assign(norm)
    if flag is not None:
        flag.set_unless_finite(total)
    inverse = 1 / (norm / correction(beta2, step, bias_correction) ** 0.5 + eps)
    step_size, share = lr / correction(beta1, step, bias_correction), 1 - beta1 if grad_averaging else 1.0
    if decoupled:
        exp_avg = beta1 * exp_avg + share * grad
        return param * (1 - lr * weight_decay) - step_size * inverse * exp_avg, exp_avg
    exp_avg = beta1 * exp_avg + share * plus_decay(grad * inverse, weight_decay, param)
    return param - step_size * exp_avg, exp_avg
