from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from apex._composed import Composed
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction


class LayerNormSmallShapeOptImpl(Composed):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float = 1e-5
    ) -> Tensor:
        return FusedLayerNormAffineFunction.apply(inputs, weight, bias, normalized_shape, eps).contiguous()
