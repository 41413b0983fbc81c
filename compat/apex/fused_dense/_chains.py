"""Apex's dense layers as chains."""

from __future__ import annotations

from typing import Any

from apogee._ops.dense.reference import NONE

ALONE = (NONE,)


def swap_middle(values: Any) -> tuple[Any, ...]:
    """Between the order of the arguments and that of a chain, which has its weights before its biases."""
    return values[0], values[1], values[3], values[2], values[4]
