"""Attention, not causal, within each of the sequences that are packed end to end."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from apex._composed import Composed
from apex.contrib.fmha._packed import packed_attention


class FMHAFun(Composed):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, is_training: bool,
        zero_tensors: bool = False,
    ) -> Tensor:  # fmt: skip
        """[token, 3, head, feature] to [token, head, feature]. Tokens of no sequence always get zeros."""
        return packed_attention(qkv, cu_seqlens, p_dropout, max_s, is_training)


class FMHA(nn.Module):
    """`config` has BERT's `attention_probs_dropout_prob`, `num_attention_heads` and `hidden_size`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout, self.h = config.attention_probs_dropout_prob, config.num_attention_heads
        self.hidden_size = config.hidden_size
        if self.hidden_size % self.h:
            raise AssertionError(f"num_attention_heads ({self.h}) must divide hidden_size ({self.hidden_size}).")
        self.d = self.hidden_size // self.h

    def forward(
        self, qkv: Tensor, cu_seqlens: Tensor, max_s: int, is_training: bool = True, zero_tensors: bool = False
    ) -> Tensor:
        tokens = qkv.reshape(-1, 3, self.h, self.d)
        return packed_attention(tokens, cu_seqlens, self.p_dropout, max_s, is_training).flatten(1)
