"""The base of Apex's autograd Functions."""

from __future__ import annotations

from typing import Any

import torch


class ApexFunction(torch.autograd.Function):
    """`forward` hands its `ctx` to an op's `record`, and the op's tensors come first among its own arguments."""

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Our own classes take every route of their op. A client's subclass gets its own methods called."""
        if cls.__module__.startswith("apex."):
            return cls.forward(None, *args, **kwargs)
        return super().apply(*args, **kwargs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return padded(ctx, *ctx.op.gradients(ctx, grads))


def padded(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    """One for each argument that the Function got."""
    count = len(ctx.needs_input_grad)
    return (*gradients, *[None] * count)[:count]
