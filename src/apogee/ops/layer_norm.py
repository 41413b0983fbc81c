"""The one op behind every LayerNorm and RMSNorm: its checks, its dtypes and the choice of a route."""

from __future__ import annotations

from typing import Any, Optional, Sequence

import torch
from torch import Tensor
from torch.fx import Proxy

from apogee._runtime import backend, versions
from apogee._runtime.streams import is_capturing
from apogee._runtime.tensors import FLOATS, HALVES
from apogee._runtime.versions import HAS_FUSED_RMS_NORM, TORCH, autocast_dtype, is_compiling, is_tracing
from apogee.ops import layer_norm_passes as passes
from apogee.ops import triton_choice
from apogee.ops.routes import EAGER, REGISTERED, as_one_node, route
from apogee.portable import layer_norm as portable

# Below this many elements, the kernels would cost the host more time than they save the GPU.
SMALL_INPUT = 2**24

# The device types on which an entry point follows autocast.
NOWHERE, ON_CUDA, ON_CUDA_AND_CPU = (), ("cuda",), ("cuda", "cpu")

_CPU_HALVES = HALVES if TORCH >= (2, 2) else ()


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype_rule: str,
    memory_efficient: bool,
    autocast: Sequence[str],
) -> Tensor:
    """Normalize the trailing dimensions `shape` of x. `result_dtype` explains the rule."""
    ordinary = type(x) is Tensor
    if not ordinary and isinstance(x, Proxy):
        return as_one_node(normalize, x, weight, bias, tuple(shape), eps, rms, dtype_rule, memory_efficient, autocast)
    on_cuda = x.is_cuda
    cuda_autocast = on_cuda and torch.is_autocast_enabled()
    untraced = ordinary and not (memory_efficient or is_compiling() or is_tracing())
    small = untraced and 0 < x.numel() < SMALL_INPUT and backend.requested() != "kernels"
    small = small and not (on_cuda and is_capturing(x.device))  # a replay costs the host nothing
    narrow = None
    if autocast and cuda_autocast and small and _all_float32(x, weight, bias):  # one cast instead of three
        if HAS_FUSED_RMS_NORM or not rms:
            return _by_torch(x, weight, bias, shape, eps, rms, False).to(autocast_dtype("cuda"))
        return normalize(x, weight, bias, shape, eps, rms, dtype_rule, False, NOWHERE).to(autocast_dtype("cuda"))
    if autocast and cuda_autocast and not small and _kernels_narrow(x, weight, bias):
        narrow = autocast_dtype("cuda")
    elif autocast and (cuda_autocast or (not on_cuda and "cpu" in autocast)):
        x, weight, bias = follow_autocast(x, weight, bias)

    dtype = x.dtype
    torch_serves = (
        untraced
        and narrow is None
        and (weight is None or weight.dtype is dtype)
        and (bias is None or bias.dtype is dtype)
        and ((HAS_FUSED_RMS_NORM or not rms) and dtype in FLOATS if on_cuda else not rms and _cpu_takes(dtype))
    )
    if torch_serves and small:
        return _by_torch(x, weight, bias, shape, eps, rms, cuda_autocast)

    chosen, out_dtype = route(x, weight, bias), narrow or result_dtype(x, weight, dtype_rule)
    if chosen == EAGER:
        width = check(x, weight, bias, shape)
        kernels = triton_choice.serves(x.device)
        if torch_serves and not kernels and x.numel():
            return _by_torch(x, weight, bias, shape, eps, rms, cuda_autocast)
        options = (kernels, float(eps), rms, out_dtype, width)
        if not torch.is_grad_enabled():
            return passes.run_forward(kernels, x, weight, bias, *options[1:])[0]
        if memory_efficient:
            return passes.NormFromOutput.apply(x, weight, bias, options)[0]
        return passes.apply_norm(x, weight, bias, options)
    if is_compiling() or not is_tracing():  # torch.jit.trace would record the checks, and warn of each
        width = check(x, weight, bias, shape)
        if chosen == REGISTERED and width and (memory_efficient or not (is_compiling() and _compiler_fuses())):
            return torch.ops.apogee.layer_norm(x, weight, bias, eps, rms, out_dtype, width, bool(memory_efficient))[0]
    return portable.normalize(x, weight, bias, list(shape), eps, rms, out_dtype)


@versions.constant_when_compiled
def _compiler_fuses() -> bool:
    """In a model, torch.compile merges a norm with the residual sum and the casts around it, which beats any call."""
    return backend.requested() != "kernels"


def _kernels_narrow(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether a kernel will run. It can write autocast's dtype itself, which saves casting three operands."""
    if any(each is not None and each.dtype not in (torch.float32, *HALVES) for each in (x, weight, bias)):
        return False
    chosen = route(x, weight, bias)
    return triton_choice.serves(x.device) if chosen == EAGER else chosen == REGISTERED


def _all_float32(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    wide = torch.float32
    return x.dtype is wide and (weight is None or weight.dtype is wide) and (bias is None or bias.dtype is wide)


def _cpu_takes(dtype: torch.dtype) -> bool:
    """On a CPU, torch sums the gradients of 16-bit parameters in 16 bits, so it gets those only for inference."""
    return dtype is torch.float32 or dtype is torch.float64 or (dtype in _CPU_HALVES and not torch.is_grad_enabled())


def _by_torch(x: Tensor, weight: Any, bias: Any, shape: Sequence[int], eps: float, rms: bool, autocast: bool) -> Tensor:
    """torch's fused operators, by the names that amp's O1 does not wrap, and out of reach of autocast."""
    if not autocast:
        return (
            torch.rms_norm(x.contiguous(), shape, weight, eps) if rms else torch.layer_norm(x, shape, weight, bias, eps)
        )
    torch.set_autocast_enabled(False)
    try:
        return _by_torch(x, weight, bias, shape, eps, rms, False)
    finally:
        torch.set_autocast_enabled(True)


def follow_autocast(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
    """The operands in the dtype of autocast on x's device, if that is on. float64 stays."""
    dtype = autocast_dtype(x.device.type)
    return [
        each.to(dtype) if dtype is not None and each is not None and each.dtype in (torch.float32, *HALVES) else each
        for each in (x, weight, bias)
    ]


def result_dtype(x: Tensor, weight: Optional[Tensor], rule: str) -> torch.dtype:
    """The dtype of the "input" or of the "weight". Under "t5" it is the weight's only where that narrows float32."""
    if weight is None or rule == "input":
        return x.dtype
    narrows = x.dtype == torch.float32 and weight.dtype != torch.float64
    return weight.dtype if rule == "weight" or narrows else x.dtype


def check(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> int:
    """Refuse operands that do not fit together, and return the number of elements in a row."""
    shape = tuple(shape)
    if not shape:
        raise RuntimeError("normalized_shape must have at least one dimension.")
    if x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"The input's shape {list(x.shape)} does not end in normalized_shape {list(shape)}.")
    if x.dtype not in FLOATS:
        raise RuntimeError(f"The input must be float16, bfloat16, float32 or float64, not {x.dtype}.")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is None:
            continue
        if parameter.shape != shape:
            raise RuntimeError(f"The {name}'s shape {list(parameter.shape)} is not normalized_shape {list(shape)}.")
        if parameter.dtype not in FLOATS:
            raise RuntimeError(f"The {name} must be float16, bfloat16, float32 or float64, not {parameter.dtype}.")
        if parameter.device != x.device:
            raise RuntimeError(f"The {name} is on {parameter.device}, but the input is on {x.device}.")
    width = 1
    for size in x.shape[-len(shape) :]:  # `shape` may hold NumPy's integers, which no kernel takes
        width *= size
    return width


def fit_parameters(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Sequence[int]]:
    """The parameters and normalized_shape for a norm over as many trailing dimensions as the weight fills."""
    shape: Any = weight.shape
    if shape != bias.shape:
        raise RuntimeError(f"The weight's shape {list(shape)} is not the bias's, {list(bias.shape)}.")
    if len(shape) == 1 and x.shape[-1:] == shape and (is_compiling() or not is_tracing()):
        return weight, bias, shape
    shape = [int(size) for size in portable.trailing_shape(x.shape, weight.numel())]
    return weight.reshape(shape), bias.reshape(shape), shape


def normalize_by_weight(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, memory_efficient: bool, autocast: Sequence[str]
) -> Tensor:
    """LayerNorm with the width and the dtype of the weight."""
    if isinstance(x, Proxy):
        return as_one_node(normalize_by_weight, x, weight, bias, eps, memory_efficient, autocast)
    return normalize(x, *fit_parameters(x, weight, bias), eps, False, "weight", memory_efficient, autocast)
