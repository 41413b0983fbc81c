"""The norms whose output has their weight's dtype."""

from __future__ import annotations

import warnings
from typing import Any, Sequence

from apogee.nn import FusedLayerNorm, FusedRMSNorm


def _mixed_options(name: str, keywords: dict[str, Any]) -> dict[str, Any]:
    if "elementwise_affine" in keywords:
        warnings.warn(f"{name} always has parameters, so it takes no `elementwise_affine`.", stacklevel=3)
        if not keywords["elementwise_affine"]:
            raise RuntimeError(f"{name} takes its dtype from its weight, so `elementwise_affine` cannot be false.")
    return {key: keywords[key] for key in ("device", "dtype") if key in keywords}


class MixedFusedLayerNorm(FusedLayerNorm):
    """A `FusedLayerNorm` whose output has the weight's dtype. Keywords that that class lacks are ignored."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        options = _mixed_options("MixedFusedLayerNorm", kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient, bias=kwargs.get("bias", True), **options)

    def _dtype_rule(self) -> str:
        return "weight"


class MixedFusedRMSNorm(FusedRMSNorm):
    """A `FusedRMSNorm` whose output has the weight's dtype. Keywords that that class lacks are ignored."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(normalized_shape, eps, True, memory_efficient, **_mixed_options("MixedFusedRMSNorm", kwargs))

    def _dtype_rule(self) -> str:
        return "weight"
