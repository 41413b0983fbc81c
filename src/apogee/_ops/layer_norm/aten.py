"""Torch's own fused norms, for small inputs and for devices without our kernels."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.layer_norm import reference
from apogee._runtime import backend, versions
from apogee._runtime.tensors import FLOATS, HALVES

# Torch takes longer over float32, and longer again if a cast must follow, so our kernels lead from fewer elements.
_MOST_WIDE, MOST_CAST = 2**24, 2**23


def by_torch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None,
    shape: Sequence[int], eps: float, rms: bool, plus_one: bool, dtype: torch.dtype, input_dtype: torch.dtype,
) -> Tensor | None:  # fmt: skip
    """By the names that amp's O1 does not wrap. None where torch would round more than once."""
    own, on_gpu = x.dtype, x.is_cuda
    if plus_one or not ((weight is None or weight.dtype is own) and (bias is None or bias.dtype is own)):
        return None
    if type(x) is not Tensor or not (dtype is own or (own is torch.float32 and dtype in HALVES)):
        return None
    if not (own in FLOATS and (versions.HAS_FUSED_RMS_NORM or not rms) if on_gpu else not rms and _cpu_takes(own)):
        return None
    if (
        on_gpu
        and own not in HALVES
        and x.numel() >= (_MOST_WIDE if dtype is own else MOST_CAST)
        and backend.gpu_for(x.device)
    ):
        return None
    casts = on_gpu and torch.is_autocast_enabled()
    if casts:
        torch.set_autocast_enabled(False)
    try:
        if rms:
            y = torch.rms_norm(x.contiguous(), shape, weight, eps)
        else:
            y = mend_higher_orders(torch.layer_norm(x, shape, weight, bias, eps), shape, eps)
    finally:
        if casts:
            torch.set_autocast_enabled(True)
    return y if dtype is own else y.to(dtype)


def _cpu_takes(dtype: torch.dtype) -> bool:
    """On a CPU, torch sums the gradients of 16-bit parameters in 16 bits, so it gets those only for inference."""
    if dtype in HALVES:
        return versions.TORCH >= (2, 2) and not torch.is_grad_enabled()
    return dtype in FLOATS


def mend_higher_orders(y: Tensor, shape: Sequence[int], eps: float) -> Tensor:
    """Torch's LayerNorm treats its statistics as constants from the third derivative on."""
    node = y.grad_fn
    if node is not None:
        node.register_hook(functools.partial(_from_the_formula, shape, eps))
    return y


def _from_the_formula(shape: Sequence[int], eps: float, grads: Sequence[Any], incoming: Sequence[Any]) -> Any:
    if not torch.is_grad_enabled():  # only under create_graph=True
        return None
    # The gradients' own node has the operands, and unlike the first one it never has them from a checkpoint.
    node: Any = next((grad.grad_fn for grad in grads if grad is not None), None)
    if not hasattr(node, "_saved_input"):  # older torch spells its backward out here, which is right
        return None
    x, weight = node._saved_input, node._saved_weight
    x, weight = x.view_as(x), weight if weight is None else weight.view_as(weight)
    y = reference.normalize(x, weight, None, list(shape), eps, False, False, x.dtype, spelt_out=True)
    asked = [index for index in (0, 1) if grads[index] is not None]
    leaves: Any = [(x, weight)[index] for index in asked]
    found = torch.autograd.grad(y, leaves, incoming[0], create_graph=True) if asked else ()
    return tuple({**dict(enumerate(grads)), **dict(zip(asked, found))}.values())
