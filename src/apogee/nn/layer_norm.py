"""The LayerNorm and RMSNorm modules. As in Apex, each base derives from `nn.Module` alone: clients test their types."""

from __future__ import annotations

import numbers
import warnings
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor, nn

from apogee.ops.layer_norm import ON_CUDA, normalize, normalize_by_weight, result_dtype
from apogee.portable.layer_norm import normalize as scriptable_normalize


def _configure(
    module: Any, names: Sequence[str], shape: Any, eps: float, affine: bool, memory_efficient: bool, **factory: Any
) -> None:
    module.normalized_shape = torch.Size([shape] if isinstance(shape, numbers.Integral) else shape)  # type: ignore[list-item]
    module.eps = eps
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


def _mixed_options(name: str, keywords: dict[str, Any]) -> dict[str, Any]:
    if "elementwise_affine" in keywords:
        warnings.warn(f"{name} always has parameters, so it takes no `elementwise_affine`.", stacklevel=3)
        if not keywords["elementwise_affine"]:
            raise RuntimeError(f"{name} takes its dtype from its weight, so `elementwise_affine` cannot be false.")
    return {key: keywords[key] for key in ("device", "dtype") if key in keywords}


class FusedLayerNorm(nn.Module):
    """`torch.nn.LayerNorm` for any pair of dtypes. The output has the input's dtype, or autocast's on a GPU.

    With `memory_efficient`, backward keeps the output instead of the input and divides it by the weight. Gradients
    are then finite but unreliable where a weight is near zero.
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
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options = normalized_shape, eps, elementwise_affine, memory_efficient
        _configure(self, ("weight", "bias"), *options, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        _reset(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, shape, rule = self.weight, self.bias, self.normalized_shape, self._dtype_rule()
        if not torch.jit.is_scripting():
            return normalize(input, weight, bias, shape, self.eps, False, rule, self.memory_efficient, ON_CUDA)
        else:
            dtype = result_dtype(input, weight, rule)
            return scriptable_normalize(input, weight, bias, list(shape), float(self.eps), False, dtype)

    def _dtype_rule(self) -> str:
        return "input"

    def extra_repr(self) -> str:
        return _describe(self)


class FusedRMSNorm(nn.Module):
    """`torch.nn.RMSNorm` for any pair of dtypes, with the options of `FusedLayerNorm`.

    The output has the input's dtype, except that a 16-bit weight narrows a float32 input, as in T5's own class.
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
        eps: float = 1e-5,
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
            dtype = result_dtype(input, weight, rule)
            return scriptable_normalize(input, weight, None, list(shape), float(self.eps), True, dtype)

    def _dtype_rule(self) -> str:
        return "t5"

    def extra_repr(self) -> str:
        return _describe(self)


class MixedFusedLayerNorm(FusedLayerNorm):
    """A `FusedLayerNorm` whose output has the weight's dtype. Keywords other than `device` and `dtype` are ignored."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(normalized_shape, eps, True, memory_efficient, **_mixed_options("MixedFusedLayerNorm", kwargs))

    def _dtype_rule(self) -> str:
        return "weight"


class MixedFusedRMSNorm(FusedRMSNorm):
    """A `FusedRMSNorm` whose output has the weight's dtype. Keywords other than `device` and `dtype` are ignored."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(normalized_shape, eps, True, memory_efficient, **_mixed_options("MixedFusedRMSNorm", kwargs))

    def _dtype_rule(self) -> str:
        return "weight"


class FastLayerNorm(nn.Module):
    """`MixedFusedLayerNorm` under the names of `apex.contrib`, over the trailing dimensions that hold `hidden_size`."""

    memory_efficient = False  # older pickles lack it

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset(self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting():
            return normalize_by_weight(x, weight, bias, self.epsilon, self.memory_efficient, ON_CUDA)
        else:
            return scriptable_normalize(x, weight, bias, list(weight.shape), float(self.epsilon), False, weight.dtype)
