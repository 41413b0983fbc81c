from __future__ import annotations

from typing import Any, Sequence

from apex.contrib.multihead_attn._module import Attention
from apex.contrib.multihead_attn.fast_self_multihead_attn_func import fast_self_attn_func
from apex.contrib.multihead_attn.fast_self_multihead_attn_norm_add_func import fast_self_attn_norm_add_func
from apex.contrib.multihead_attn.self_multihead_attn_func import self_attn_func


class SelfMultiheadAttn(Attention):
    """Attention of `query` to itself; `key` and `value` are not read.

    The rows of `in_proj_weight` are [head, (q, k, v), feature], where torch's are [(q, k, v), head, feature].
    With `include_norm_add` the result is query + dropout(attention(layer_norm(query))).
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl)
        if mask_additive and include_norm_add:
            raise AssertionError("mask_additive does not go with include_norm_add.")
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive
        self._create_parameters()

    def _layout(self) -> Sequence[tuple[str, str, int, bool]]:
        if self.separate_qkv_params:
            return [(f"{part}_weight", f"{part}_bias", 1, False) for part in "qkv"]
        return [("in_proj_weight", "in_proj_bias", 3, False)]

    @property
    def attn_func(self) -> Any:
        if self.impl == "default":
            return self_attn_func
        return fast_self_attn_norm_add_func if self.include_norm_add else fast_self_attn_func
