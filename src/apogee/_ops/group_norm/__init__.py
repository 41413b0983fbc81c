"""GroupNorm with an optional SiLU, for any rank, layout and dtypes."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor
from torch.fx import Proxy

from apogee._ops.checks import check_float
from apogee._ops.define import Pass, as_one_node, define_op
from apogee._ops.group_norm import launch, reference
from apogee._ops.layer_norm import default_eps
from apogee._runtime import backend, versions

# Below this many elements, the kernels would cost the host more time than they save the GPU, where torch's can serve.
SMALL_INPUT = 2**22


def is_silu(activation: str | None) -> bool:
    if activation is None or activation == "":
        return False
    if not isinstance(activation, str) or activation.lower() not in ("silu", "swish"):
        raise ValueError(f"The activation is {activation!r}; it must be 'silu', 'swish' or None.")
    return True


def check(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, *options: Any) -> None:
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups != 0:
        raise RuntimeError(
            f"GroupNorm needs an input of shape [N, C, ...] with C divisible by the {groups} groups, "
            f"not one of shape {list(x.shape)}."
        )
    check_float("The input", x, x.shape, x.device)
    for name, parameter in (("The weight", weight), ("The bias", bias)):
        if parameter is not None:
            check_float(f"{name}, with a value for each of the input's channels,", parameter, x.shape[1:2], x.device)


backward = Pass(
    "group_norm_backward",
    "(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, Tensor stats, int groups, bool silu, bool sums_weight, "
    "bool sums_bias) -> 3",
    reference.backward,
    launch.plan_backward,
)


def _gradients(
    wanted: Sequence[bool], dy: Any, x: Tensor, weight: Any, bias: Any, stats: Tensor, groups: int, _: float, silu: bool
) -> Any:
    if dy is None:
        return None, None, None
    sums = (wanted[1] and weight is not None, wanted[2] and bias is not None)
    return backward(dy, x, weight, bias, stats, groups, silu, *sums)


def _formula(x: Tensor, *args: Any) -> Tensor:
    """Torch's operator can give an empty input's weight a gradient of NaN, so it serves only for recordings."""
    is_recorded = (
        x.numel() > 0 if versions.is_compiling() else versions.is_tracing()
    ) and not versions.is_transforming()
    return (reference.by_operator if is_recorded else reference.spelt_out)(x, *args)


def _by_torch(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor | None:
    """Torch keeps the statistics of 16-bit input in 16 bits. On a GPU, our kernels cost less than the casts."""
    if type(x) is not Tensor or not x.is_contiguous():
        return None
    if x.is_cuda and x.dtype is not reference.arithmetic_dtype(x, weight, bias) and backend.gpu_for(x.device):
        return None
    check(x, weight, bias, *options)
    return reference.by_operator(x, weight, bias, *options)


norm = define_op(
    Pass(
        "group_norm",
        "(Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, bool silu) -> 2",
        reference.forward,
        launch.plan_forward,
        check,
    ),
    _gradients,
    formula=_formula,
    by_torch=_by_torch,
    small=SMALL_INPUT,
)


def normalize(x: Tensor, groups: int, weight: Any, bias: Any, eps: float | None, silu: bool) -> Tensor:
    if type(x) is not Tensor and isinstance(x, Proxy):
        return as_one_node(normalize, x, groups, weight, bias, eps, silu)
    return norm(x, weight, bias, int(groups), default_eps(x) if eps is None else float(eps), silu)
