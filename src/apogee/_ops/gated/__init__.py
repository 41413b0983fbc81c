"""Gated activations, alone or with the linear layer after them. Neither keeps the activation's output."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.checks import check_float
from apogee._ops.define import Pass, define_op
from apogee._ops.gated import launch, reference
from apogee._runtime.tensors import compute_dtype


def _check(gate: Tensor, up: Tensor | None, *others: Any) -> None:
    check_float("gate", gate, gate.shape, gate.device)
    if gate.dim() == 0 or (up is None and gate.shape[-1] % 2 != 0):
        raise RuntimeError(
            f"gate needs a last dimension, and without up an even one, but has shape {list(gate.shape)}."
        )
    if up is not None:
        check_float("up", up, gate.shape, gate.device)
        if up.dtype != gate.dtype:
            raise RuntimeError(f"gate is {gate.dtype}, but up is {up.dtype}.")


_forward = Pass(
    "gated", "(Tensor gate, Tensor? up, int activation) -> 1", reference.forward, launch.plan_forward, _check
)
_backward = Pass(
    "gated_backward",
    "(Tensor dy, Tensor gate, Tensor? up, int activation, bool recomputes) -> 3",
    reference.backward,
    launch.plan_backward,
)
gated = define_op(_forward, lambda wanted, *args: _backward(*args, False)[:2], compiler_fuses=True)


def _project(gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, activation: int) -> tuple[Tensor]:
    hidden: Any = _forward(gate, up, activation)[0]
    return (torch._C._nn.linear(hidden, weight, bias),)  # a name that amp's O1 leaves alone


def _unproject(
    wanted: Sequence[bool], dy: Tensor, gate: Tensor, up: Any, weight: Tensor, bias: Any, activation: int
) -> Any:
    rows, width = dy.reshape(-1, dy.shape[-1]), weight.shape[1]
    dhidden = torch._VF.mm(rows, weight).reshape(*dy.shape[:-1], width)  # type: ignore[attr-defined]
    dgate, dup, hidden = _backward(dhidden, gate, up, activation, wanted[2])
    del dhidden
    dweight = None if hidden is None else torch._VF.mm(rows.t(), hidden.reshape(-1, width))  # type: ignore[attr-defined]
    dbias = rows.sum(0, dtype=compute_dtype([dy.dtype])).to(dy.dtype) if wanted[3] and bias is not None else None
    return dgate, dup, dweight, dbias


gated_linear = define_op(
    Pass(
        "gated_linear",
        "(Tensor gate, Tensor? up, Tensor weight, Tensor? bias, int activation) -> 1",
        _project,
        None,
        _check,
    ),
    _unproject,
    compiler_fuses=True,
    autocast=True,
)
