"""Differences between torch versions, and the private torch functions that we lean on."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from typing import Any, Callable, ContextManager, Sequence, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def major_minor(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


TORCH = major_minor(torch.__version__)


def is_compiling() -> bool:
    """Anything here that the compiler cannot trace would run this outside it, and give False."""
    if TORCH >= (2, 3):
        return torch.compiler.is_compiling()
    return TORCH >= (2, 0) and torch._utils.is_compiling()


def eager_only(function: Function) -> Function:
    """Have torch.compile call `function` instead of tracing it. Unlike the public decorator, this imports nothing."""
    if TORCH != (2, 0):
        return torch._disable_dynamo(function) if TORCH > (2, 0) else function  # type: ignore[return-value]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        dynamo = sys.modules.get("torch._dynamo")
        return (function if dynamo is None else dynamo.disable(function))(*args, **kwargs)

    return wrapper  # type: ignore[return-value]


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Tell autograd about writes that it did not see."""
    if TORCH >= (2, 5):
        torch.autograd.graph.increment_version(tensors)
    elif TORCH >= (2, 1):
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
    else:
        with torch.no_grad():
            for tensor in tensors:
                # The portable path wrote sparse ones in autograd's sight.
                if tensor.layout is torch.strided and not is_zero_tensor(tensor):
                    tensor.copy_(tensor)  # bumps the version, and then finds nothing to copy


def has_storage(tensor: Tensor) -> bool:
    """False inside vmap and torch.func's other transforms, whose tensors have no address to ask for."""
    if TORCH >= (2, 0):
        return torch._C._has_storage(tensor)
    try:
        tensor.data_ptr()
    except RuntimeError:  # the only way to ask
        return False
    return True


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is one of autograd's immutable zeros, which have no memory."""
    return TORCH >= (1, 11) and tensor._is_zerotensor()


def overrides_operators(kind: type) -> bool:
    """Whether a Tensor subclass could give torch's operators another meaning."""
    inherited = (Tensor, torch.nn.Parameter, torch._C._TensorBase)
    return any(
        hook in vars(base) and vars(base)[hook] is not torch._C._disabled_torch_function_impl
        for base in kind.__mro__
        if base not in inherited
        for hook in ("__torch_function__", "__torch_dispatch__")
    )


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A check that its arguments have the classes, dtypes, devices, shapes and strides that `tensors` have now."""
    if TORCH >= (2, 4):
        # Dynamo's guard does the comparison in one C++ call, several times as fast as reading the attributes.
        guards: Any = torch._C._dynamo.guards
        return guards.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
            dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
        ).check
    expected = _metadata(tensors)
    return lambda *others: _metadata(others) == expected


def _metadata(tensors: Sequence[Tensor]) -> list[Any]:
    return [
        isinstance(t, Tensor)
        and t.layout is torch.strided
        and has_storage(t)
        and (type(t), t.dtype, t.device, t.shape, t.stride())
        for t in tensors
    ]


_NOTHING = contextlib.nullcontext()
# Torch 1.10 reports autocast's dtype as a new object, which equals no other.
_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast gives on this device type, or None while it is off."""
    if TORCH >= (2, 4):
        # Some versions of torch.compile cannot trace the question, so it is not asked of the usual devices.
        available = device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)
        enabled = available and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if enabled else None
    if device_type == "cuda" and torch.is_autocast_enabled():
        return _DTYPES[str(torch.get_autocast_gpu_dtype())]
    if device_type == "cpu" and torch.is_autocast_cpu_enabled():
        return _DTYPES[str(torch.get_autocast_cpu_dtype())]
    return None


def without_autocast(device_type: str) -> ContextManager[Any]:
    dtype = autocast_dtype(device_type)  # torch 1.10 warns unless it gets one that the device has
    return _NOTHING if dtype is None else torch.autocast(device_type, dtype=dtype, enabled=False)


def widens_products(device: torch.device) -> bool:
    """Whether a product of 16-bit matrices can be added to a float32 one in one call."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and TORCH >= (2, 8) and torch.cuda.get_device_capability(device) >= (8, 0)


def is_exporting() -> bool:
    """Whether torch.export is recording. Under torch.compile the public function says yes on some versions."""
    if TORCH >= (2, 13):
        return torch.compiler.is_exporting()
    if TORCH >= (2, 7):
        return torch.compiler._is_exporting_flag or (TORCH < (2, 10) and _dynamo_exports())
    return HAS_CUSTOM_OPS and (torch.compiler._is_compiling_flag or _dynamo_exports())  # only export sets that there


def is_transforming() -> bool:
    """Whether forward-mode AD or a transform of torch.func is under way."""
    if TORCH >= (2, 5):
        return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return forward_ad._current_level >= 0 or (TORCH >= (2, 0) and _func_transforms())


def has_dispatch_mode() -> bool:
    """Whether something, such as make_fx or selective checkpointing, watches each operator."""
    return TORCH >= (2, 0) and torch._C._len_torch_dispatch_stack() > 0


def is_watched() -> bool:
    """Whether anything takes note of the operators that run now, or gives them another meaning."""
    return is_compiling() or is_tracing() or is_transforming() or has_dispatch_mode()


def constant_when_compiled(function: Function) -> Function:
    """Have torch.compile call `function` once and keep the result. Unlike the public decorator, it imports nothing."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _func_transforms() -> bool:
    """Older versions of torch.compile break their graph at this question."""
    return torch._C._are_functorch_transforms_active()


def _dynamos_tracer() -> Any:
    translator = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(translator, "tls", None), "current_tx", None)


@constant_when_compiled
def _dynamo_exports() -> bool:
    """Older versions of strict export set no flag while Dynamo traces for them."""
    return getattr(_dynamos_tracer(), "export", False)


def forbids_graph_breaks() -> bool:
    """Whether torch.compile is tracing with `fullgraph=True` or the like. For a `constant_when_compiled` function."""
    return any(getattr(_dynamos_tracer(), name, False) for name in ("one_graph", "error_on_graph_break"))


is_tracing: Callable[[], Any] = torch._C._get_tracing_state  # a fifth of the cost of torch.jit.is_tracing
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # once CUDA runs
# The compiler's own allocation, at a quarter of the cost of torch.empty
EMPTY_ON_CURRENT_GPU = vars(torch._C._dynamo.guards)["_empty_strided_cuda"] if TORCH >= (2, 4) else None
HAS_CUSTOM_OPS = TORCH >= (2, 4)
HAS_FUSED_RMS_NORM = TORCH >= (2, 9)  # on CUDA only
