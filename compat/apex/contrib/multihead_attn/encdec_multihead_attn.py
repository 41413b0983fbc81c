from __future__ import annotations

from typing import Any, Sequence

from apex.contrib.multihead_attn._module import Attention
from apex.contrib.multihead_attn.encdec_multihead_attn_func import encdec_attn_func
from apex.contrib.multihead_attn.fast_encdec_multihead_attn_func import fast_encdec_attn_func
from apex.contrib.multihead_attn.fast_encdec_multihead_attn_norm_add_func import fast_encdec_attn_norm_add_func


class EncdecMultiheadAttn(Attention):
    """Attention of `query` to `key`, which gives the values too. `in_proj_weight_kv` is [head, (k, v), feature]."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl)
        self._create_parameters()

    def _layout(self) -> Sequence[tuple[str, str, int, bool]]:
        return [("in_proj_weight_q", "in_proj_bias_q", 1, False), ("in_proj_weight_kv", "in_proj_bias_kv", 2, True)]

    @property
    def attn_func(self) -> Any:
        functions = (fast_encdec_attn_func, fast_encdec_attn_norm_add_func)
        return encdec_attn_func if self.impl == "default" else functions[bool(self.include_norm_add)]
