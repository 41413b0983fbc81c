"""What the two attention modules share."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from apex.contrib._attention import dropout_rate
from apex.contrib.multihead_attn import _block
from apex.normalization import FusedLayerNorm


class Attention(nn.Module):
    """`impl` only chooses the names of the norm's parameters: both compute the same."""

    mask_additive = False
    out_proj_weight: Tensor
    out_proj_bias: Tensor | None
    lyr_nrm_gamma_weights: Any
    lyr_nrm_beta_weights: Any

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float, bias: bool, include_norm_add: bool, impl: str
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise AssertionError(f"num_heads ({num_heads}) must divide embed_dim ({embed_dim}).")
        if impl not in ("fast", "default"):
            raise AssertionError(f"impl must be 'fast' or 'default', not {impl!r}.")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.bias, self.include_norm_add = dropout_rate(dropout, True), bias, include_norm_add
        self.impl, self.scaling = impl, self.head_dim**-0.5

    def _layout(self) -> Sequence[tuple[str, str, int, bool]]:
        """For each input projection: the names of its weight and bias, its parts, and whether it reads `key`."""
        raise NotImplementedError

    def _create_parameters(self) -> None:
        width, layout = self.embed_dim, [*self._layout(), ("out_proj_weight", "out_proj_bias", 1, False)]
        for name, _, parts, _ in layout:
            self.register_parameter(name, nn.Parameter(torch.empty(parts * width, width)))
        for _, name, parts, _ in layout:
            self.register_parameter(name, nn.Parameter(torch.empty(parts * width)) if self.bias else None)
        if self.include_norm_add:
            is_fast = self.impl == "fast"
            for name in ("lyr_nrm_gamma_weights", "lyr_nrm_beta_weights"):
                self.register_parameter(name, nn.Parameter(torch.empty(width)) if is_fast else None)
            self.lyr_nrm = None if is_fast else FusedLayerNorm(width, _block.NORM_EPS)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for projection in (*self._projections(), _block.Projection(self.out_proj_weight, self.out_proj_bias)):
            # The gain gives stacked weights the bound of a square one.
            nn.init.xavier_uniform_(projection.weight, gain=math.sqrt((projection.parts + 1) / 2))
            if projection.bias is not None:
                nn.init.zeros_(projection.bias)
        if self.include_norm_add and self.lyr_nrm is not None:
            self.lyr_nrm.reset_parameters()
        elif self.include_norm_add:
            nn.init.ones_(self.lyr_nrm_gamma_weights)
            nn.init.zeros_(self.lyr_nrm_beta_weights)

    def _projections(self) -> list[_block.Projection]:
        return [
            _block.Projection(getattr(self, weight), getattr(self, bias), parts, of_memory)
            for weight, bias, parts, of_memory in self._layout()
        ]

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """Tensors are [position, batch, feature]. Dropout follows `is_training`, and not `train()` or `eval()`.

        Args:
            key_padding_mask: [batch, key], non-zero where hidden; with `mask_additive`, added to the scores.
            attn_mask: [query, key], non-zero where hidden.
        """
        if attn_mask is not None and (key_padding_mask is not None or self.mask_additive or attn_mask.dim() != 2):
            raise AssertionError("attn_mask must be 2-D, and goes with neither key_padding_mask nor mask_additive.")
        mask = key_padding_mask if attn_mask is None else attn_mask
        options = _block.Options(
            attn_mask is not None, is_training, self.num_heads, mask, self.dropout, self.mask_additive, self.scaling
        )
        inputs, output = self._projections(), _block.Projection(self.out_proj_weight, self.out_proj_bias)
        if inputs[-1].of_memory and key is None:
            raise TypeError(f"{type(self).__name__} needs `key`, from which it takes the keys and the values.")
        memory = key if inputs[-1].of_memory else None
        if not self.include_norm_add:
            return _block.attention(query, memory, inputs, output, options), None
        if self.lyr_nrm is None:
            normalized = _block.normalize(query, self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights)
        else:
            normalized = self.lyr_nrm(query)
        return _block.add_residual(query, _block.attention(normalized, memory, inputs, output, options), options), None
