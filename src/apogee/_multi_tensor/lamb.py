"""LAMB, whose trust ratios need the norms of whole tensors: one pass measures, and a second one moves."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from torch import Tensor

from apogee._multi_tensor.formulas import Betas, adam_direction, advance_moments, plus_decay
from apogee._multi_tensor.jobs import cell
from apogee._multi_tensor.plan import Plan, Work
from apogee._multi_tensor.tracing import Input, PerRow
from apogee._multi_tensor.update import Context, Control, Counting, Update
from apogee._multi_tensor.values import Value, where


class Lamb(NamedTuple):
    """The hyperparameters of the update before its trust ratio."""

    betas: Betas
    eps: Value
    weight_decay: Value
    step: Value
    bias_correction: bool
    decoupled: bool
    grad_averaging: bool
    grad_norm: Value
    max_grad_norm: Value  # zero or less: no clipping

    def moments(self, param: Value, grad: Value, exp_avg: Value, exp_avg_sq: Value) -> Sequence[Value]:
        clips = (self.grad_norm > self.max_grad_norm) & (self.max_grad_norm > 0)
        grad = grad * where(clips, self.max_grad_norm / self.grad_norm, 1.0)
        grad = grad if self.decoupled else plus_decay(grad, self.weight_decay, param)
        return advance_moments(grad, exp_avg, exp_avg_sq, self.betas, self.grad_averaging)

    def change(self, param: Value, exp_avg: Value, exp_avg_sq: Value) -> Value:
        direction, factor = adam_direction(exp_avg, exp_avg_sq, self.betas, self.eps, self.step, self.bias_correction)
        return plus_decay(direction * factor, self.weight_decay, param) if self.decoupled else direction * factor


def trust_ratio(param_norm: Value, update_norm: Value, weight_decay: Value, always_adapt: bool) -> Value:
    adapts = (param_norm != 0) & (update_norm != 0) & (always_adapt or weight_decay != 0)
    return where(adapts, param_norm / update_norm, 1.0)


def _stores_early(context: Context) -> bool:
    """Moments that would lose bits in storage are kept back until the second pass."""
    return all(dtype is context.rows.real for dtype in context.state_dtypes)


def _measure(param: Value, grad: Value, *state: Value, context: Context, **settings: Any) -> Sequence[Any]:
    rule = Lamb(**settings)
    moments = rule.moments(param, grad, *state)
    context.rows.total(param)
    context.rows.total(rule.change(param, *moments))
    return (None, *(moments if _stores_early(context) else state))


def _move(
    param: Value, grad: Value, *state: Value, context: Context, lr: Value, always_adapt: bool, squares: Sequence[Value],
    flag: Input | None, **settings: Any,
) -> Sequence[Value]:  # fmt: skip
    rule = Lamb(**settings)
    moments = state if _stores_early(context) else rule.moments(param, grad, *state)
    if flag is not None:
        flag.set_unless_finite(squares[0] + squares[1])
    ratio = trust_ratio(squares[0].sqrt(), squares[1].sqrt(), rule.weight_decay, always_adapt)
    return (param - lr * ratio * rule.change(param, *moments), *moments)


def prepare(
    plan: Plan,
    extras: tuple[str, ...],
    hyperparameters: Mapping[str, Any],
    control: Control,
    counting: Counting,
    flag: Tensor | None = None,
) -> list[Work]:
    """For rows on one device. Beside `Lamb`'s fields it takes `lr` and `always_adapt`. The flag tells of inf or NaN."""
    takes_step = "step" not in hyperparameters
    settings = {name: value for name, value in hyperparameters.items() if name in Lamb._fields}
    first = Update(_measure, takes_step, True, extras).prepare(plan, settings, control, counting)
    measured = dict(hyperparameters, squares=tuple(map(PerRow, first.totals)), flag=cell(flag))
    return [first, Update(_move, takes_step, True, extras).prepare(plan, measured, control, counting)]
