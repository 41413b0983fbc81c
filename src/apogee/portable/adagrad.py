"""Adagrad."""

from __future__ import annotations

from apogee.portable.rows import Rows
from apogee.runtime.rules import AdagradRule


def update(rows: Rows, rule: AdagradRule) -> None:
    """[grad, param, sum of squares]."""
    for grads, params, sums in rows.batches():
        grad, param = grads.read(), params.edit()
        if rule.decoupled:
            param.mul_(1 - rule.lr * rule.weight_decay)
        else:
            grad = grad.plus(param, rule.weight_decay)
        squares = sums.edit().add_square_(grad, 1.0)
        params.store(param.add_quotient_(grad, squares.sqrt_plus(rule.eps), -rule.lr))
        sums.store(squares)
