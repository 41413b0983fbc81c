"""The LayerNorm and RMSNorm modules. As in Apex, each base derives from `nn.Module` alone: clients test their types."""

# TorchScript compiles some of this, and older versions read only typing's spellings.
# ruff: noqa: UP006

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any, List, Optional, Sequence

import torch
from torch import Tensor, fx, nn

from apogee._ops.define import as_one_node
from apogee._ops.layer_norm import default_eps, norm, norm_from_output, reference
from apogee._runtime.versions import autocast_dtype

# The device types on which an entry point follows autocast.
NOWHERE, ON_CUDA, ON_CUDA_AND_CPU = (), ("cuda",), ("cuda", "cpu")


def result_dtype(x: Tensor, weight: Optional[Tensor], rule: str) -> torch.dtype:
    """The dtype of the "input" or of the "weight". Under "t5" it is the weight's only where that narrows float32."""
    if weight is None or rule == "input":
        return x.dtype
    narrows = x.dtype == torch.float32 and weight.dtype != torch.float64
    return weight.dtype if rule == "weight" or narrows else x.dtype


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float | None, rms: bool,
    dtype_rule: str, memory_efficient: bool, autocast: Sequence[str],
) -> Tensor:  # fmt: skip
    """A norm with Apex's dtypes. The pickles of traced models hold this function's name and arguments."""
    if type(x) is not Tensor and isinstance(x, fx.Proxy):
        return as_one_node(normalize, x, weight, bias, tuple(shape), eps, rms, dtype_rule, memory_efficient, autocast)
    dtype, kind = result_dtype(x, weight, dtype_rule), "cuda" if x.is_cuda else "cpu"
    if kind in autocast and dtype is not torch.float64:
        dtype = autocast_dtype(kind) or dtype
    args = (x, weight, bias, tuple(shape), default_eps(x) if eps is None else float(eps), rms, False, dtype, x.dtype)
    return norm_from_output(*args)[0] if memory_efficient else norm(*args)


def _scripted(
    x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], shape: List[int], eps: Optional[float], rms: bool,
    rule: str,
) -> Tensor:  # fmt: skip
    chosen = default_eps(x) if eps is None else eps
    return reference.normalize(x, weight, bias, shape, chosen, rms, False, result_dtype(x, weight, rule))


def _configure(
    module: Any, names: Sequence[str], shape: Any, eps: Any, affine: bool, memory_efficient: bool, **factory: Any
) -> None:
    module.normalized_shape = torch.Size([shape] if isinstance(shape, numbers.Integral) else shape)  # type: ignore[list-item]
    module.eps = float(eps) if isinstance(eps, int) else eps  # for TorchScript
    module.elementwise_affine = affine
    module.memory_efficient = memory_efficient
    for name in names:
        module.register_parameter(
            name, nn.Parameter(torch.empty(module.normalized_shape, **factory)) if affine else None
        )
    module.reset_parameters()


def _reset(weight: Tensor | None, bias: Tensor | None) -> None:
    if weight is not None:
        nn.init.ones_(weight)
    if bias is not None:
        nn.init.zeros_(bias)


def _describe(module: Any) -> str:
    return f"{module.normalized_shape}, eps={module.eps}, elementwise_affine={module.elementwise_affine}"


class FusedLayerNorm(nn.Module):
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the trailing dimensions `normalized_shape`.

    Unlike `torch.nn.LayerNorm`, it takes any pair of dtypes. The output has the input's, or under CUDA autocast that
    of autocast, where torch's is float32. Nothing is cast first, and the result is rounded once. Apex rounds three
    times.

    Args:
        eps: None stands for float32's machine epsilon, or float64's for a float64 input.
        elementwise_affine: whether there are a weight and a bias. They start at one and at zero.
        memory_efficient: the backward keeps the output instead of the input, which saves memory if the next layer
            keeps that anyway, so do not change it in place. It divides by the weight: gradients are finite but
            unreliable where a weight is near zero, or far smaller than its bias.
        bias: False leaves out the bias.

    Example:
        >>> FusedLayerNorm(2)(torch.tensor([1.0, 3.0], dtype=torch.bfloat16)).detach()
        tensor([-1.,  1.], dtype=torch.bfloat16)
    """

    __constants__ = ("normalized_shape", "eps", "elementwise_affine")
    if TYPE_CHECKING:  # TorchScript cannot read these annotations
        normalized_shape: torch.Size
        eps: float
        weight: nn.Parameter
        bias: nn.Parameter
    memory_efficient = False  # older pickles lack it

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options = normalized_shape, eps, elementwise_affine, memory_efficient
        _configure(self, ("weight", "bias"), *options, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        _reset(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, shape, rule = self.weight, self.bias, self.normalized_shape, self._dtype_rule()
        if not torch.jit.is_scripting():
            return normalize(input, weight, bias, shape, self.eps, False, rule, self.memory_efficient, ON_CUDA)
        else:
            return _scripted(input, weight, bias, list(shape), self.eps, False, rule)

    def _dtype_rule(self) -> str:
        return "input"

    def extra_repr(self) -> str:
        return _describe(self)


class FusedRMSNorm(nn.Module):
    """`x / sqrt(mean(x^2) + eps) * weight`, with the arguments and the autocast of `FusedLayerNorm`.

    Unlike `torch.nn.RMSNorm`, it is fused for any pair of dtypes, and `eps` is 1e-5 by default, as in Apex. The output
    has the input's dtype, except that a 16-bit weight narrows a float32 input, as in T5's own class.

    Example:
        >>> FusedRMSNorm(2, dtype=torch.bfloat16)(torch.tensor([-3.0, 3.0])).detach()
        tensor([-1.,  1.], dtype=torch.bfloat16)
    """

    __constants__ = ("normalized_shape", "eps", "elementwise_affine")
    __jit_unused_properties__ = ["variance_epsilon"]  # noqa: RUF012
    if TYPE_CHECKING:  # TorchScript cannot read these annotations
        normalized_shape: torch.Size
        eps: float
        weight: nn.Parameter
    memory_efficient = False  # older pickles lack it

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options = normalized_shape, eps, elementwise_affine, memory_efficient
        _configure(self, ("weight",), *options, device=device, dtype=dtype)

    @property
    def variance_epsilon(self) -> float:
        """T5's name for `eps`."""
        return self.eps

    @variance_epsilon.setter
    def variance_epsilon(self, value: float) -> None:
        self.eps = value

    def reset_parameters(self) -> None:
        _reset(self.weight, None)

    def forward(self, input: Tensor) -> Tensor:
        weight, shape, rule = self.weight, self.normalized_shape, self._dtype_rule()
        if not torch.jit.is_scripting():
            return normalize(input, weight, None, shape, self.eps, True, rule, self.memory_efficient, ON_CUDA)
        else:
            return _scripted(input, weight, None, list(shape), self.eps, True, rule)

    def _dtype_rule(self) -> str:
        return "t5"

    def extra_repr(self) -> str:
        return _describe(self)
