from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops import dense as _op
from apogee._ops.dense import chain as _chain
from apogee._ops.dense import mlp_function
from apogee.nn import MLP


class MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        return _chain.record(ctx, *_op.unpack_mlp(bias, activation, args))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        needed = ctx.needs_input_grad[2:]
        results = _chain.gradients(ctx, grads[0], (*needed, *(False,) * len(ctx.activations)))
        return (None, None, *results[: len(needed)])
