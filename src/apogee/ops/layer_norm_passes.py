"""The two passes of LayerNorm and RMSNorm on checked arguments: their layout, their autograd and their operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime import versions
from apogee._runtime.tensors import compute_dtype
from apogee.ops import triton_choice
from apogee.ops.dispatch import kernel_twin
from apogee.ops.routes import EAGER, REGISTERED, route
from apogee.portable import layer_norm as portable

LEAST_DIVISOR = 1e-30  # keeps a zero weight from giving NaN when eps is 0


def _as_rows(tensor: Tensor, width: int) -> Tensor:
    if tensor.is_contiguous() or (tensor.dim() == 2 and tensor.shape[1] == width and tensor.stride(1) == 1):
        return tensor
    return tensor.contiguous()


def _as_vector(parameter: Tensor | None) -> Tensor | None:
    if parameter is None or (parameter.dim() == 1 and parameter.is_contiguous()):
        return parameter
    return parameter.contiguous().view(-1)


def run_forward(
    kernels: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    out_dtype: torch.dtype,
    width: int,
) -> tuple[Tensor, Tensor | None, Tensor]:
    function = kernel_twin(portable.forward) if kernels and x.numel() else portable.forward
    return function(_as_rows(x, width), _as_vector(weight), _as_vector(bias), eps, rms, out_dtype, width)


def run_backward(
    kernels: bool,
    dy: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    from_output: bool,
    dx_dtype: torch.dtype,
    width: int,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    function = portable.backward
    if kernels and dy.numel():
        function, dy, saved = kernel_twin(function), _as_rows(dy, width), _as_rows(saved, width)
    mean, invvar = _as_vector(mean), invvar.contiguous()  # hooks on saved tensors may change any layout
    eps = max(eps, LEAST_DIVISOR) if from_output else eps
    dx, dweight, dbias = function(
        dy, saved, mean, invvar, _as_vector(weight), _as_vector(bias), eps, rms, from_output, dx_dtype, width
    )
    return dx, _shaped_like(dweight, weight), _shaped_like(dbias, bias)


def _shaped_like(gradient: Any, parameter: Tensor | None) -> Tensor | None:
    return gradient if parameter is None or parameter.dim() == 1 else gradient.reshape(parameter.shape)


def routed_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    out_dtype: torch.dtype,
    width: int,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """y and the statistics, for callers that do their own autograd."""
    chosen = route(x, weight, bias)
    if chosen == REGISTERED:
        y, mean, invvar = torch.ops.apogee.layer_norm(x, weight, bias, eps, rms, out_dtype, width, False)
        return y, None if rms else mean, invvar
    kernels = chosen == EAGER and triton_choice.serves(x.device)
    y, mean, invvar = run_forward(kernels, x, weight, bias, eps, rms, out_dtype, width)
    # In torch 2.11, a compiled Function gets zero gradients if its last step is a cast that changes nothing.
    return y.clone() if versions.is_compiling() else y, mean, invvar


def routed_backward(
    dy: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *options: Any,
    registered: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The three gradients. Grad mode is on only under `create_graph=True`, which needs torch's operators."""
    chosen = REGISTERED if registered else route(dy, saved, weight, bias)
    differentiable = torch.is_grad_enabled()
    if chosen == REGISTERED and not differentiable:
        dx, dweight, dbias = torch.ops.apogee.layer_norm_backward(dy, saved, mean, invvar, weight, bias, *options)
        return dx, None if weight is None else dweight, None if bias is None else dbias
    kernels = chosen == EAGER and not differentiable and triton_choice.serves(dy.device)
    return run_backward(kernels, dy, saved, mean, invvar, weight, bias, *options)


def save(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    results: tuple[Tensor, Tensor | None, Tensor],
    eps: float,
    rms: bool,
    width: int,
    from_output: bool,
) -> None:
    y, mean, invvar = results
    ctx.save_for_backward(y if from_output else x, None if from_output or rms else mean, invvar, weight, bias)
    ctx.options = (eps, rms, from_output, x.dtype, width)


def gradients(ctx: Any, dy: Tensor, registered: bool = False) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The backward of a forward that called `save`, and whose only differentiable result is y."""
    if ctx.options[2] and torch.is_grad_enabled():
        raise RuntimeError(
            "With memory_efficient=True, this entry point has no second derivative. "
            "Use the modules or the functional forms, or pass memory_efficient=False."
        )
    return routed_backward(dy, *ctx.saved_tensors, *ctx.options, registered=registered)


class Norm(torch.autograd.Function):
    """The norm that keeps its input for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Any) -> Tensor:
        kernels, eps, rms, out_dtype, width = options
        results = run_forward(kernels, x, weight, bias, eps, rms, out_dtype, width)
        save(ctx, x, weight, bias, results, eps, rms, width, False)
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        return (*routed_backward(dy, *ctx.saved_tensors, *ctx.options), None)


# Without `Function.apply`'s care for torch.func, which the eager route has ruled out. It is a tenth of a forward.
apply_norm = super(torch.autograd.Function, Norm).apply  # type: ignore[misc]


class NormFromOutput(torch.autograd.Function):
    """The norm that keeps its output. That says nothing of the input's scale, so second derivatives need invvar too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Any) -> tuple[Tensor, Tensor]:
        kernels, eps, rms, out_dtype, width = options
        results = run_forward(kernels, x, weight, bias, eps, rms, out_dtype, width)
        save(ctx, x, weight, bias, results, eps, rms, width, True)
        ctx.set_materialize_grads(False)
        return results[0], results[2]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dinvvar: Tensor | None) -> Any:  # type: ignore[override]
        y, _, invvar, weight, bias = ctx.saved_tensors
        dy = torch.zeros_like(y) if dy is None else dy
        dx, dweight, dbias = routed_backward(dy, y, None, invvar, weight, bias, *ctx.options)
        if dinvvar is not None:
            eps, width = max(ctx.options[0], LEAST_DIVISOR), ctx.options[-1]
            extra = portable.backward_of_invvar(dinvvar, y, invvar, _as_vector(weight), _as_vector(bias), eps, width)
            dx = dx + extra.to(dx.dtype)
        return dx, dweight, dbias, None


# An operator cannot return None, so an empty tensor stands for each absent result.
def _forward_operator(x: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, invvar = run_forward(triton_choice.serves(x.device), x, *args[:-1])
    return y, invvar.new_empty(0) if mean is None else mean, invvar


def _forward_shapes(
    x: Tensor, weight: Any, bias: Any, eps: float, rms: bool, out_dtype: torch.dtype, width: int, from_output: bool
) -> tuple[Tensor, Tensor, Tensor]:
    wide = compute_dtype(operand.dtype for operand in (x, weight, bias) if operand is not None)
    rows = x.numel() // width
    return (
        x.new_empty(x.shape, dtype=out_dtype),
        x.new_empty(0 if rms else rows, dtype=wide),
        x.new_empty(rows, dtype=wide),
    )


def _backward_operator(dy: Tensor, *args: Any) -> tuple[Tensor, ...]:
    with torch.no_grad():
        results = run_backward(triton_choice.serves(dy.device), dy, *args)
    return tuple(dy.new_empty(0) if result is None else result for result in results)


def _backward_shapes(dy: Tensor, saved: Tensor, mean: Any, invvar: Tensor, *args: Any) -> tuple[Tensor, ...]:
    weight, bias, _, _, _, dx_dtype, _ = args
    parameters = [dy.new_empty(0) if each is None else each.new_empty(each.shape) for each in (weight, bias)]
    return (dy.new_empty(dy.shape, dtype=dx_dtype), *parameters)


def _save_for_operator(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, bias, eps, rms, _, width, from_output = inputs
    save(ctx, x, weight, bias, output, eps, rms, width, from_output)
    ctx.mark_non_differentiable(*output[1:])


def _differentiate_operator(ctx: Any, dy: Tensor, *unused: Tensor) -> Any:
    return (*gradients(ctx, dy, registered=True), None, None, None, None, None)


if versions.HAS_CUSTOM_OPS:
    _library = torch.library.Library("apogee", "FRAGMENT")
    _library.define(
        "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool rms, ScalarType out_dtype, SymInt width, "
        "bool from_output) -> (Tensor, Tensor, Tensor)",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    _library.define(
        "layer_norm_backward(Tensor dy, Tensor saved, Tensor? mean, Tensor invvar, Tensor? weight, Tensor? bias, "
        "float eps, bool rms, bool from_output, ScalarType dx_dtype, SymInt width) -> (Tensor, Tensor, Tensor)",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    for _name, _run, _shapes in (
        ("layer_norm", _forward_operator, _forward_shapes),
        ("layer_norm_backward", _backward_operator, _backward_shapes),
    ):
        _library.impl(_name, versions.eager_only(_run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"apogee::{_name}", _shapes, lib=_library)
    torch.library.register_autograd(
        "apogee::layer_norm", _differentiate_operator, setup_context=_save_for_operator, lib=_library
    )
