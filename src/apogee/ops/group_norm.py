"""GroupNorm with an optional SiLU. The kernels serve channels-last input, and torch's own operator the rest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from apogee._runtime.tensors import FLOATS
from apogee._runtime.versions import HAS_CUSTOM_OPS, is_compiling, is_tracing
from apogee.ops import dispatch
from apogee.ops.routes import EAGER, PLAIN, as_one_node, route
from apogee.portable import group_norm as portable


def is_silu(act: str | None) -> bool:
    if act is None or act == "":
        return False
    if not isinstance(act, str) or act.lower() not in ("silu", "swish"):
        raise ValueError(f"act is {act!r}; it must be 'silu', 'swish' or None.")
    return True


def check_arguments(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int) -> None:
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups != 0:
        raise RuntimeError(
            f"GroupNorm needs an input of shape (N, C, ...) with C divisible by the {groups} groups, "
            f"not one of shape {tuple(x.shape)}."
        )
    for name, tensor in (("input", x), ("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.dtype not in FLOATS:
            raise RuntimeError(f"GroupNorm's {name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}.")
        if tensor.device != x.device:
            raise RuntimeError(f"GroupNorm's {name} is on {tensor.device}, but its input is on {x.device}.")
        if name != "input" and tensor.shape != (x.shape[1],):
            raise RuntimeError(
                f"GroupNorm's {name} has shape {tuple(tensor.shape)}, "
                f"which does not match the channels of an input of shape {tuple(x.shape)}."
            )


def _suits_kernels(x: Tensor) -> bool:
    return x.numel() > 0 and portable.is_channels_last(x)


def _run(function: Any, x: Tensor, *args: Any) -> Any:
    if _suits_kernels(x):
        function = dispatch.choose(function, *(arg for arg in args if isinstance(arg, Tensor)))
    return function(*args)


def _dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, silu: bool) -> Any:
    return _run(portable.forward, x, x, _dense(weight), _dense(bias), int(groups), float(eps), silu)


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, groups: int, silu: bool
) -> Any:
    return _run(portable.backward, x, grad, x, _dense(weight), _dense(bias), stats.contiguous(), int(groups), silu)


def _registered_backward(grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any) -> Any:
    x_grad, weight_grad, bias_grad = torch.ops.apogee.group_norm_backward(grad, x, weight, bias, *args)
    return x_grad, None if weight is None else weight_grad, None if bias is None else bias_grad


def _routed_backward(*args: Any) -> Any:
    chosen = route(*args[:5])
    return (_backward if chosen == EAGER else portable.backward if chosen == PLAIN else _registered_backward)(*args)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, first_order: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    x, weight, bias, stats = ctx.saved_tensors
    groups, eps, silu = ctx.options
    if torch.is_grad_enabled():  # only under create_graph=True, where the statistics must depend on x
        stats = portable.statistics(x, groups, eps, stats.dtype)
        first_order = portable.backward
    return (*first_order(grad, x, weight, bias, stats, groups, silu), None, None, None)


class GroupNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _gradients(ctx, grads[0], _routed_backward)


def _backward_operator(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for an absent parameter's gradient."""
    return tuple(grad.new_empty(0) if result is None else result for result in _backward(grad, *args))


def _forward_shapes(x: Tensor, weight: Any, bias: Any, groups: int, *unused: Any) -> tuple[Tensor, Tensor]:
    stats = x.new_empty(2 * x.shape[0] * groups, dtype=portable.arithmetic_dtype(x, weight, bias))
    return portable.like_input(torch.empty_like(x), x), stats


def _backward_shapes(grad: Tensor, x: Tensor, weight: Any, bias: Any, *unused: Any) -> tuple[Tensor, ...]:
    parameters = [grad.new_empty(0) if given is None else given.new_empty(given.shape) for given in (weight, bias)]
    return (portable.like_input(torch.empty_like(x), x), *parameters)


if HAS_CUSTOM_OPS:
    _forward_op = torch.library.custom_op(
        "apogee::group_norm",
        _forward,
        mutates_args=(),
        schema="(Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, bool silu) -> (Tensor, Tensor)",
    )
    _forward_op.register_fake(_forward_shapes)
    _forward_op.register_autograd(lambda ctx, grad, _: _gradients(ctx, grad, _registered_backward), setup_context=_save)
    torch.library.custom_op(
        "apogee::group_norm_backward",
        _backward_operator,
        mutates_args=(),
        schema="(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor stats, int groups, bool silu)"
        " -> (Tensor, Tensor, Tensor)",
    ).register_fake(_backward_shapes)


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    if isinstance(x, Proxy):
        return as_one_node(group_norm, x, groups, weight, bias, eps, silu)
    args = (x, weight, bias, groups, eps, silu)
    if not is_compiling() and is_tracing():  # torch.jit.trace would record the checks, and warn of each
        return portable.composite(*args)
    check_arguments(x, weight, bias, groups)
    if x.numel() == 0:  # where torch's operator can give the weight a gradient of NaN
        return (x + sum([given.sum() for given in (weight, bias) if given is not None])).to(x.dtype)
    chosen = route(x, weight, bias) if portable.is_channels_last(x) else PLAIN
    if chosen == PLAIN:
        return portable.composite(*args)
    return (GroupNormFunction.apply(*args) if chosen == EAGER else torch.ops.apogee.group_norm(*args))[0]


def forward_with_stats(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool
) -> tuple[Tensor, Tensor]:
    """The differentiable result, and the statistics that `backward_from_stats` takes."""
    check_arguments(x, weight, bias, groups)
    args, chosen = (x, weight, bias, groups, eps, silu), route(x, weight, bias)
    if chosen == PLAIN:
        stats = portable.statistics(x.detach(), groups, eps, portable.arithmetic_dtype(x, weight, bias))
        return group_norm(x, groups, weight, bias, eps, silu), stats
    return GroupNormFunction.apply(*args) if chosen == EAGER else torch.ops.apogee.group_norm(*args)


def backward_from_stats(
    grad: Tensor, stats: Tensor, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weight` and `bias`, with no autograd graph."""
    check_arguments(x, weight, bias, groups)
    if grad.shape != x.shape or grad.device != x.device or grad.dtype not in FLOATS:
        raise RuntimeError(
            f"The gradient ({tuple(grad.shape)}, {grad.dtype}, {grad.device}) does not match "
            f"the input ({tuple(x.shape)}, {x.dtype}, {x.device})."
        )
    check_stats(stats, x, groups)
    stats = stats.flatten().to(portable.arithmetic_dtype(x, weight, bias))
    with torch.no_grad():
        return _routed_backward(grad, x, weight, bias, stats, groups, silu)


def check_stats(stats: Tensor, x: Tensor, groups: int) -> None:
    count = 2 * x.shape[0] * groups
    if stats.numel() != count or stats.device != x.device or stats.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(
            f"The statistics must be {count} float32 values on {x.device}, "
            f"not {stats.numel()} of {stats.dtype} on {stats.device}."
        )
