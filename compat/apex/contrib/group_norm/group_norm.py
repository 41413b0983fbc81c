"""Apex's GroupNorm functions. It has one for each of its kernels; here they are all the same op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime.versions import HAS_CUSTOM_OPS
from apogee.nn.group_norm import GroupNorm, get_cc_and_sm_count
from apogee.ops import group_norm as _ops


def _checked_silu(x: Tensor, G: int, weight: Tensor, bias: Tensor, act: str | None, passes: int = 1) -> bool:
    """Whether `act` is SiLU. Apex's functions answer bad arguments with an AssertionError."""
    try:
        _ops.check_arguments(x, weight, bias, G)
        silu = _ops.is_silu(act)
    except (RuntimeError, ValueError) as error:
        raise AssertionError(str(error)) from None
    if passes not in (1, 2):
        raise AssertionError(f"passes is {passes}; it must be 1 or 2.")
    return silu


def cuda_group_norm_nhwc(
    x: Tensor, G: int, weight: Tensor, bias: Tensor, eps: float, act: str | None = None, algo: Any = None
) -> Tensor:
    return _ops.group_norm(x, G, weight, bias, eps, _checked_silu(x, G, weight, bias, act))


cuda_group_norm_nhwc_one_pass = cuda_group_norm_nhwc_two_pass = cuda_group_norm_v2_nhwc = cuda_group_norm_nhwc


def torch_group_norm(x: Tensor, g: int, w: Tensor | None, b: Tensor | None, eps: float, act: str | None = "") -> Tensor:
    """Torch's own operators, evaluated in the weight's dtype."""
    y = torch.group_norm(x if w is None else x.to(w.dtype), g, w, b, eps)
    return (torch.nn.functional.silu(y) if _ops.is_silu(act) else y).to(x.dtype)


def group_norm_nhwc_fprop(
    x: Tensor,
    G: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    act: str | None = None,
    passes: int = 1,
    use_group_norm_v2: bool = False,
) -> tuple[Tensor, Tensor]:
    """The differentiable result, and the statistics that `group_norm_nhwc_bprop` takes."""
    return _ops.forward_with_stats(x, G, weight, bias, eps, _checked_silu(x, G, weight, bias, act, passes))


def group_norm_nhwc_bprop(
    grad_output: Tensor,
    sums: Tensor,
    x: Tensor,
    G: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    act: str | None = None,
    passes: int = 1,
    use_group_norm_v2: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weight` and `bias`."""
    silu = _checked_silu(x, G, weight, bias, act, passes)
    return _ops.backward_from_stats(grad_output, sums, x, G, weight, bias, silu)


if HAS_CUSTOM_OPS:
    _ARGUMENTS = (
        "Tensor x, int G, Tensor weight, Tensor bias, float eps, str? act=None, int passes=1, "
        "bool use_group_norm_v2=False"
    )
    _library = torch.library.Library("apex", "FRAGMENT")
    _library.define(f"group_norm_nhwc_fprop({_ARGUMENTS}) -> (Tensor, Tensor)")
    _library.define(f"group_norm_nhwc_bprop(Tensor grad_output, Tensor sums, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
    _library.impl("group_norm_nhwc_fprop", group_norm_nhwc_fprop, "CompositeImplicitAutograd")
    _library.impl("group_norm_nhwc_bprop", group_norm_nhwc_bprop, "CompositeImplicitAutograd")


class GroupNormNHWC(_ops.GroupNormFunction):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, x: Tensor, G: int, weight: Tensor, bias: Tensor, eps: float, act: str | None = "", algo: Any = None
    ) -> Tensor:
        silu = _checked_silu(x, G, weight, bias, act)
        return _ops.GroupNormFunction.forward(ctx, x, weight, bias, G, eps, silu)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        x_grad, weight_grad, bias_grad = _ops.GroupNormFunction.backward(ctx, *grads)[:3]
        return x_grad, None, weight_grad, bias_grad, None, None, None


class GroupNormOnePass(GroupNormNHWC):
    pass


class GroupNormTwoPass(GroupNormNHWC):
    pass
