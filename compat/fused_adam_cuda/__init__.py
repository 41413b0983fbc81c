"""Apex's extension behind the contrib FusedAdam, which has the formula. fairseq calls it directly."""

from __future__ import annotations

from torch import Tensor

from amp_C._arguments import TensorLists, check_call
from apex.contrib.optimizers import _old_adam
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.update import COPY, Control, Counting
from apogee._runtime.tensors import Scalar

_NAMES = ("g", "p", "m", "v", "p_copy")
_UPDATES = {4: _old_adam.UPDATE, 5: _old_adam.UPDATE._replace(extras=(COPY,))}


def _run(
    plan: Plan, lr: Scalar, beta1: Scalar, beta2: Scalar, eps: Scalar, grad_scale: Scalar, step: Scalar, eps_mode: int,
    bias_correction: int, weight_decay: Scalar,
) -> None:  # fmt: skip
    group = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, bias_correction=bias_correction == 1)
    settings = _old_adam.settings(group, eps_mode)
    _UPDATES[len(plan.lists)].prepare(plan, settings, Control(1 / grad_scale), Counting(step - 1))()


def adam(
    p: Tensor, p_copy: Tensor, m: Tensor, v: Tensor, g: Tensor, lr: Scalar, beta1: Scalar, beta2: Scalar, eps: Scalar,
    grad_scale: Scalar, step: Scalar, eps_mode: int, bias_correction: int, weight_decay: Scalar,
) -> None:  # fmt: skip
    """Update `p` with g / grad_scale. `p_copy` receives the result, or is empty. `eps_mode` 0 puts eps in the root."""
    lists = [[g], [p], [m], [v], [p_copy]][: 5 if p_copy.numel() and not _is_same(p, p_copy) else 4]
    plan = Plan(lists, _describe, written=range(1, 5), untracked=True)
    _run(plan, lr, beta1, beta2, eps, grad_scale, step, eps_mode, bias_correction, weight_decay)


def _is_same(p: Tensor, p_copy: Tensor) -> bool:
    """fairseq passes a float32 parameter as its own copy."""
    return p.dtype is p_copy.dtype and p.is_set_to(p_copy)


def _describe(column: int, row: int) -> str:
    return _NAMES[column]


def adam_mt(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    eps: Scalar, grad_scale: Scalar, step: Scalar, eps_mode: int, bias_correction: int, weight_decay: Scalar,
) -> None:  # fmt: skip
    """[p, m, v, g], and optionally copies of p. The flag is neither read nor set."""
    order = [3, 0, 1, 2, 4][: len(tensor_lists)]
    plan = check_call(chunk_size, noop_flag, tensor_lists, [4, 5], written=range(1, 5), order=order).plan
    _run(plan, lr, beta1, beta2, eps, grad_scale, step, eps_mode, bias_correction, weight_decay)
