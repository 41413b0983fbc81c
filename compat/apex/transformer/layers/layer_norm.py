"""Norms that tag their parameters, so that a sequence-parallel client knows to all-reduce their gradients."""

from __future__ import annotations

from typing import Any, Sequence

from apex import normalization
from apex.contrib import layer_norm as contrib

__all__ = ["FastLayerNorm", "FusedLayerNorm", "MixedFusedLayerNorm"]


def _tag(enabled: bool, *owners: Any) -> None:
    for owner in owners:
        if owner is not None:
            owner.sequence_parallel_enabled = enabled


class FusedLayerNorm(normalization.FusedLayerNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        sequence_parallel_enabled: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, **options)
        _tag(sequence_parallel_enabled, self, self.weight, self.bias)


class MixedFusedLayerNorm(normalization.MixedFusedLayerNorm):
    def __init__(self, normalized_shape: int | Sequence[int], eps: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(normalized_shape, eps, **kwargs)
        self.sequence_parallel_enabled = kwargs.get("sequence_parallel_enabled", False)
        if self.sequence_parallel_enabled:
            _tag(self.sequence_parallel_enabled, self.weight, self.bias)


class FastLayerNorm(contrib.FastLayerNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, *, sequence_parallel_enabled: bool = False, **options: Any
    ) -> None:
        super().__init__(hidden_size, eps, **options)
        _tag(sequence_parallel_enabled, self, self.weight, self.bias)
