"""The rules. Each takes a function and gives a wrapper that passes calls through while casts are off."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from apogee._runtime.casts import switch, thread
from apogee._runtime.versions import TORCH
from apogee.amp._casts.compilers import script_as
from apogee.amp._casts.convert import call_cast, has_sparse, holds, is_covered, log_cast, rebuilt
from apogee.amp._casts.suspension import call_with

Function = Callable[..., Any]
Rule = Callable[[Function], Function]
FLOAT = torch.float32


def name_of(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def standing_for(function: Function) -> Rule:
    # The __dict__ of a class or a Module is no metadata.
    updated = () if isinstance(function, (type, torch.nn.Module)) else functools.WRAPPER_UPDATES
    return lambda wrapper: script_as(functools.update_wrapper(wrapper, function, updated=updated), function)


def half_function(fn: Function) -> Function:
    """While casts are active, give `fn` its float32 arguments in 16 bits.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> amp.half_function(lambda x: x.dtype)(torch.ones(2))
        torch.float16
    """
    name = name_of(fn)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if switch.on and not thread.suspended:
            return call_cast(fn, args, kwargs, FLOAT, switch.half, name)
        return fn(*args, **kwargs)

    return wrapper


def float_function(fn: Function) -> Function:
    """While casts are active, give `fn` its 16-bit arguments in float32.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> amp.float_function(lambda x: x.dtype)(torch.ones(2).half())
        torch.float32
    """
    name = name_of(fn)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if switch.on and not thread.suspended:
            return call_cast(fn, args, kwargs, switch.half, FLOAT, name)
        return fn(*args, **kwargs)

    return wrapper


def promote_function(fn: Function) -> Function:
    """While casts are active, give `fn` a mix of 16-bit and float32 arguments in float32.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> amp.promote_function(lambda x, y: x.dtype)(torch.ones(2).half(), torch.ones(2))
        torch.float32
    """
    name = name_of(fn)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if switch.on and not thread.suspended:
            values = (*args, *kwargs.values()) if kwargs else args
            if holds(values, switch.half) and holds(values, FLOAT):
                return call_cast(fn, args, kwargs, switch.half, FLOAT, name)
        return fn(*args, **kwargs)

    return wrapper


def promote_operator(fn: Function) -> Function:
    """Torch promotes a mix within the kernel, unless the float32 operand alone has no dimensions."""
    promoted = promote_function(fn)

    @standing_for(fn)
    def wrapper(self: Any, other: Any) -> Any:
        if isinstance(other, Tensor) and self.dtype is not other.dtype and not (self.ndim and other.ndim):
            return promoted(self, other)
        return fn(self, other)

    return wrapper


def float_after_first(fn: Function) -> Function:
    """A batch norm takes input of either dtype, as long as its weights and statistics are float32."""
    name = name_of(fn)

    @standing_for(fn)
    def wrapper(input: Any, *args: Any, **kwargs: Any) -> Any:
        if switch.on and not thread.suspended:
            values = (*args, *kwargs.values()) if kwargs else args
            if holds(values, switch.half) and holds((input, *values), FLOAT):
                return call_cast(functools.partial(fn, input), args, kwargs, switch.half, FLOAT, name)
        return fn(input, *args, **kwargs)

    return wrapper


def uncast(fn: Function) -> Function:
    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call_with(True, fn, args, kwargs)

    return wrapper


def float_region(fn: Function) -> Function:
    """The float32 rule for a function whose own Python code must not be cast either."""
    return float_function(uncast(fn))


def float_then_written(fn: Function) -> Function:
    """An in-place function works on a float32 copy of a 16-bit tensor, which then gets the result."""
    general = float_function(fn)

    @standing_for(fn)
    def wrapper(input: Any, *args: Any, **kwargs: Any) -> Any:
        result = general(input, *args, **kwargs)
        return result if result is input or result is NotImplemented else input.copy_(result)

    return wrapper


def float_power_in_place(fn: Function) -> Function:
    """`a **= b` writes into a 16-bit `a`, and binds the name to the float32 result, which cannot overflow."""
    general = float_function(fn)

    @standing_for(fn)
    def wrapper(self: Any, other: Any) -> Any:
        result = general(self, other)
        if result is not self and result is not NotImplemented:
            self.copy_(result)
        return result

    return wrapper


def match_assigned(fn: Function) -> Function:
    """`a[index] = b` wants equal dtypes if the index is a tensor."""
    general = match_self(fn)

    @standing_for(fn)
    def wrapper(self: Any, index: Any, value: Any) -> Any:
        is_mix = isinstance(value, Tensor) and value.dtype is not self.dtype
        return general(self, index, value) if is_mix else fn(self, index, value)

    return wrapper


def _is_plain_half(value: Any) -> bool:
    return switch.on and type(value) is Tensor and value.dtype is switch.half and is_covered(value)


def float_by_keyword(fn: Function) -> Function:
    """The float32 rule for functions whose `dtype=` widens the input without making a copy of it."""
    name, general = name_of(fn), float_function(fn)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # A fourth positional argument of softmax is the dtype.
        fits = 0 < len(args) < 4 and kwargs.get("dtype") is None and kwargs.get("out") is None
        if fits and _is_plain_half(args[0]) and not thread.suspended:
            log_cast(switch.half, FLOAT, name)
            return fn(*args, **{**kwargs, "dtype": FLOAT})
        return general(*args, **kwargs)

    return wrapper


def float_cross_entropy(fn: Function) -> Function:
    """The float32 rule without a float32 copy of the logits, which are often a model's largest tensor."""
    general, nll_loss = float_function(fn), float_function(torch.nn.functional.nll_loss)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # The two losses share their first seven parameters; the eighth is the smoothing.
        if 2 <= len(args) <= 7 and _is_plain_half(args[0]) and not thread.suspended:
            logits, target = args[:2]
            has_labels = type(target) is Tensor and target.dtype is torch.int64
            if has_labels and logits.ndim > 1 and not kwargs.get("label_smoothing"):
                log_cast(switch.half, FLOAT, "cross_entropy")
                kwargs.pop("label_smoothing", None)
                return nll_loss(torch.log_softmax(logits, 1, dtype=FLOAT), *args[1:], **kwargs)
        return general(*args, **kwargs)

    return wrapper


def match_self(fn: Function) -> Function:
    """An in-place method takes its other arguments in the dtype of the tensor that it writes."""
    as_half, as_float = half_function(fn), float_function(fn)

    @standing_for(fn)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = as_half if self.dtype is switch.half else as_float if self.dtype is FLOAT else fn
        return chosen(self, *args, **kwargs)

    return wrapper


def float_in_place(fn: Function) -> Function:
    """A 16-bit tensor cannot take a float32 result in place."""
    name, general = name_of(fn), float_function(fn)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if switch.on and not thread.suspended and holds(args[:1] or kwargs.values(), switch.half):
            raise NotImplementedError(
                f"amp runs `{name.rstrip('_')}` in float32, so `{name}` cannot write into a {switch.half} tensor. "
                "Use the out-of-place form, or call it under `amp.disable_casts()`."
            )
        return general(*args, **kwargs)

    return wrapper


@functools.lru_cache(maxsize=None)
def banned(message: str) -> Rule:
    def rule(fn: Function) -> Function:
        general = float_function(fn)

        @standing_for(fn)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            refuses = switch.on and not (thread.suspended or switch.allow_banned)
            if refuses and holds((*args, *kwargs.values()), switch.half):
                raise NotImplementedError(message)
            return general(*args, **kwargs)

        return wrapper

    return rule


def half_kernel(fn: Function) -> Function:
    """The 16-bit rule for torch's own functions. Old torch lacks many of their 16-bit CPU kernels."""
    return half_function(fn if TORCH >= (2, 5) else computed_in_float_on_cpu(fn))


def half_unless_sparse(fn: Function) -> Function:
    """Torch's sparse products lack 16-bit kernels."""
    narrow, wide = half_kernel(fn), float_function(fn)

    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (wide if has_sparse(args) else narrow)(*args, **kwargs)

    return wrapper


def computed_in_float_on_cpu(fn: Function) -> Function:
    @standing_for(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        applies = switch.on and not thread.suspended and "cpu" in switch.device_types and kwargs.get("out") is None
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if not applies or first is None or first.is_cuda or first.dtype is not switch.half:
            return fn(*args, **kwargs)
        keywords = {key: _recast(value, switch.half, FLOAT) for key, value in kwargs.items()}
        # `fn` may call other wrappers, which would narrow the operands again.
        return _recast(call_with(True, fn, _recast(args, switch.half, FLOAT), keywords), FLOAT, switch.half)

    return wrapper


def _recast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return rebuilt(value, [_recast(item, source, target) for item in value])
    return value.to(target) if isinstance(value, Tensor) and value.dtype is source else value
