"""LayerNorm and RMSNorm over trailing dimensions, for any dtypes. With `plus_one`, the scale is 1 + weight."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.checks import check_float
from apogee._ops.define import Pass, define_op
from apogee._ops.layer_norm import aten, launch, reference
from apogee._runtime import versions

# Below this many elements, the kernels would cost the host more time than they save the GPU.
SMALL_INPUT = 2**25

_OPTIONS = "SymInt[] shape, float eps, bool rms, bool plus_one, ScalarType dtype"
_FORWARD = f"(Tensor x, Tensor? weight, Tensor? bias, {_OPTIONS}, ScalarType input_dtype) -> 3"


def check(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], *options: Any) -> None:
    if not shape:
        raise RuntimeError("normalized_shape must have at least one dimension.")
    if x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"The input's shape {list(x.shape)} does not end in normalized_shape {list(shape)}.")
    check_float("The input", x, x.shape, x.device)
    for name, parameter in (("The weight", weight), ("The bias", bias)):
        if parameter is not None:
            check_float(name, parameter, shape, x.device)


def default_eps(x: Tensor) -> float:
    """What `eps=None` means in torch: the machine epsilon of the arithmetic."""
    return 2.0**-52 if x.dtype == torch.float64 else 2.0**-23


backward = Pass(
    "layer_norm_backward",
    "(Tensor dy, Tensor saved, Tensor? weight, Tensor? bias, Tensor invvar, Tensor? mean, "
    f"{_OPTIONS}, bool from_output, bool sums_weight, bool sums_bias) -> 3",
    reference.backward,
    launch.plan_backward,
)


def _formula(x: Tensor, weight: Any, bias: Any, shape: Sequence[int], *options: Any) -> Tensor:
    """Torch's LayerNorm is wrong in forward mode over forward mode too. It serves where nobody can go that far."""
    is_recorded = (versions.is_compiling() or versions.is_tracing()) and not versions.is_transforming()
    return reference.normalize(x, weight, bias, list(shape), *options[:4], spelt_out=not is_recorded)


def _from_input(
    wanted: Sequence[bool], dy: Tensor, x: Tensor, weight: Any, bias: Any, invvar: Tensor, mean: Any, *options: Any
) -> Any:
    sums = (wanted[1] and weight is not None, wanted[2] and bias is not None)
    return backward(dy, x, weight, bias, invvar, mean, *options[:4], options[5], False, *sums)


def _from_output(
    wanted: Sequence[bool], dy: Any, dinvvar: Any, y: Tensor, weight: Any, bias: Any, invvar: Tensor, *options: Any
) -> Any:
    shape, eps, rms, plus_one, _, dtype = options
    sums = (wanted[1] and weight is not None, wanted[2] and bias is not None)
    dy = torch.zeros_like(y) if dy is None else dy
    dx, *others = backward(dy, y, weight, bias, invvar, None, shape, eps, rms, plus_one, dtype, True, *sums)
    if dinvvar is not None:
        dx = dx + reference.backward_of_invvar(dinvvar, y, weight, bias, invvar, shape, eps, plus_one).to(dtype)  # type: ignore[operator]
    return (dx, *others)


norm = define_op(
    Pass("layer_norm", _FORWARD, reference.forward, launch.plan_forward, check),
    _from_input,
    formula=_formula,
    by_torch=aten.by_torch,
    small=SMALL_INPUT,
    compiler_fuses=True,  # with the residual sum and the casts around it, which beats any call
)
# The output says nothing of the input's scale, so for higher derivatives the inverse deviation is an output too.
norm_from_output = define_op(
    Pass("layer_norm_from_output", _FORWARD, reference.forward, launch.plan_forward, check),
    _from_output,
    formula=lambda *args: (_formula(*args), None),
    outputs=2,
    keep=lambda x, weight, bias, y, invvar, mean: (y, weight, bias, invvar),
)
