"""How a differentiable op must run so that whatever is watching torch, if anything, sees what it does."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.fx import Proxy

from apogee._runtime import versions
from apogee._runtime.tensors import is_plain
from apogee.ops import triton_choice

EAGER = "eager"  # an autograd.Function over the kernels or their portable twins
REGISTERED = "registered"  # an operator of torch.library over the kernels; only where they serve the device
PLAIN = "plain"  # torch's own differentiable operators


def route(x: Tensor, *others: Tensor | None) -> str:
    """The route for an op on these tensors. torch.compile can trace this function."""
    if versions.is_compiling():
        if versions.is_exporting() or versions.is_transforming():
            return PLAIN
        for tensor in (x, *others):
            if tensor is not None and type(tensor) not in (Tensor, torch.nn.Parameter):
                return PLAIN
        return REGISTERED if _kernels_serve(x.device) else PLAIN
    if versions.is_tracing() or versions.is_transforming() or not is_plain(x):
        return PLAIN
    for tensor in others:
        if tensor is not None and not is_plain(tensor):
            return PLAIN
    return REGISTERED if versions.has_dispatch_mode() and _kernels_serve(x.device) else EAGER


@versions.constant_when_compiled
def _kernels_serve(device: torch.device) -> bool:
    return triton_choice.serves(device)


def as_one_node(function: Callable[..., Any], x: Proxy, *args: Any) -> Any:
    """Record a call in the graph of torch.fx.symbolic_trace, whose proxies have no dtype or shape to branch on."""
    return x.tracer.create_proxy("call_function", function, (x, *args), {})
