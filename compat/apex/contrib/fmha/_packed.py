"""Attention within each of several sequences that lie end to end."""

from __future__ import annotations

import functools
from typing import NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from apex.contrib._attention import attend, dropout_rate, hiding
from apogee._runtime.backend import is_nvidia
from apogee._runtime.versions import TORCH, eager_only

_MOST_PADDING = 1.5  # times the tokens of a batch


class _Batch(NamedTuple):
    """Sequences of similar lengths, padded to the longest."""

    sequences: int
    length: int
    is_padding: Optional[Tensor]  # [sequences, 1, 1, length]


class _Packing(NamedTuple):
    batches: Sequence[_Batch]
    gather: Optional[Tensor]  # the token for each place in the batches; None if the tokens are one batch as they lie
    scatter: Optional[Tensor]  # the place of each token. Those of no sequence get the one after the last
    has_strays: bool = False


def _by_length(spans: Sequence[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Groups of (length, start), longest first, whose padding stays within bounds."""
    groups: list[list[tuple[int, int]]] = []
    tokens = 0
    for span in sorted(spans, reverse=True):
        if not groups or groups[-1][0][0] * (len(groups[-1]) + 1) > _MOST_PADDING * (tokens + span[0]):
            groups.append([])
            tokens = 0
        groups[-1].append(span)
        tokens += span[0]
    return groups


@functools.lru_cache(maxsize=4)  # the layers of a model share one
def _packing(bounds: tuple[int, ...], total: int, device: torch.device) -> _Packing:
    spans = [(end - start, start) for start, end in zip(bounds, bounds[1:]) if end > start]
    has_strays = bounds[-1] - bounds[0] < total
    if not has_strays and len({length for length, _ in spans}) <= 1:
        return _Packing([_Batch(len(spans), total // max(len(spans), 1), None)], None, None)
    with torch.inference_mode(False):
        batches, indices, are_tokens = [], [], []
        for group in _by_length(spans) or [[(0, 0)]]:
            lengths, starts = torch.tensor(group, device="cpu").t()[:, :, None]
            places = torch.arange(group[0][0], device="cpu")
            is_padding = places >= lengths
            indices.append((starts + places % lengths).flatten())  # padding repeats the sequence's own tokens
            are_tokens.append(~is_padding.flatten())
            mask = is_padding[:, None, None].to(device) if group[-1][0] < group[0][0] else None
            batches.append(_Batch(len(group), group[0][0], mask))
        gather, is_token = torch.cat(indices), torch.cat(are_tokens)
        scatter = torch.full((total,), len(gather), device="cpu")
        scatter[gather[is_token]] = is_token.nonzero()[:, 0]
        return _Packing(batches, gather.to(device), scatter.to(device), has_strays)


def _checked_bounds(qkv: Tensor, cu_seqlens: Tensor, max_s: int) -> tuple[int, ...]:
    if qkv.dim() != 4 or qkv.shape[1] != 3:
        raise RuntimeError(f"qkv must be [token, 3, head, feature], not {tuple(qkv.shape)}.")
    if cu_seqlens.dim() != 1 or cu_seqlens.is_floating_point() or len(cu_seqlens) == 0:
        raise RuntimeError(f"cu_seqlens must be a vector of integers, not {cu_seqlens.dtype} {list(cu_seqlens.shape)}.")
    bounds, longest = tuple(cu_seqlens.tolist()), int(max_s)
    if bounds[0] < 0 or bounds[-1] > len(qkv):
        raise RuntimeError(f"cu_seqlens runs from {bounds[0]} to {bounds[-1]}, but qkv has {len(qkv)} tokens.")
    for index, (start, end) in enumerate(zip(bounds, bounds[1:])):
        if not 0 <= end - start <= longest:
            raise RuntimeError(f"By cu_seqlens, sequence {index} has {end - start} tokens; max_s is {longest}.")
    return bounds


def _attend_batch(tokens: Tensor, batch: _Batch, dropout: float) -> Tensor:
    parts = tokens.reshape(batch.sequences, batch.length, *tokens.shape[1:]).unbind(2)
    query, key, value = (part.transpose(1, 2) for part in parts)
    term = None if batch.is_padding is None else hiding(batch.is_padding, tokens.dtype)
    return attend(query, key, value, term, tokens.shape[3] ** -0.5, dropout).transpose(1, 2).flatten(0, 1)


def _by_flash(qkv: Tensor, cu_seqlens: Tensor, bounds: Sequence[int], dropout: float) -> Tensor | None:
    """One call with no padding, or None where torch's flash attention cannot serve."""
    if TORCH < (2, 5) or not is_nvidia(qkv.device) or qkv.shape[3] % 8 or (bounds[0], bounds[-1]) != (0, len(qkv)):
        return None
    parts, cuda = qkv.unbind(1), torch.backends.cuda
    query, key, value = (part[None].transpose(1, 2) for part in parts)
    if not cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, dropout, False, False)):
        return None
    edges = cu_seqlens.to(qkv.device, torch.int32).contiguous()
    longest = max(end - start for start, end in zip(bounds, bounds[1:]))
    return torch.ops.aten._flash_attention_forward(*parts, edges, edges, longest, longest, dropout, False, False)[0]


@eager_only
def packed_attention(qkv: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, is_training: bool) -> Tensor:
    """[token, 3, head, feature] to [token, head, feature]. It reads `cu_seqlens` on the host."""
    if p_dropout >= 1:
        raise RuntimeError(f"p_dropout must be below 1, not {p_dropout}.")
    dropout = dropout_rate(p_dropout, is_training)
    bounds = _checked_bounds(qkv, cu_seqlens, max_s)
    unpadded = _by_flash(qkv, cu_seqlens, bounds, dropout)
    if unpadded is not None:
        return unpadded.contiguous()
    packing = _packing(bounds, len(qkv), qkv.device)
    padded = qkv if packing.gather is None else qkv.index_select(0, packing.gather)
    sizes = [batch.sequences * batch.length for batch in packing.batches]
    parts = padded.split(sizes) if len(sizes) > 1 else [padded]
    results = [_attend_batch(part, batch, dropout) for part, batch in zip(parts, packing.batches)]
    results += [results[0].new_zeros(1, *qkv.shape[2:])] if packing.has_strays else []
    joined = torch.cat(results) if len(results) > 1 else results[0]
    return (joined if packing.scatter is None else joined.index_select(0, packing.scatter)).to(qkv.dtype).contiguous()
