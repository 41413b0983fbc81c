"""The attention block on time-first tensors [position, batch, feature], which all the modules and Functions compute."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex.contrib._attention import attend, dropout_rate, hiding
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction

NORM_EPS = 1e-5


class Projection(NamedTuple):
    """Its rows are [head, part, feature], the parts being the next of query, key and value."""

    weight: Tensor
    bias: Optional[Tensor] = None
    parts: int = 1
    of_memory: bool = False  # it reads the encoder's output, not the query


class Options(NamedTuple):
    use_time_mask: bool  # the mask is [query, key], not [batch, key]
    is_training: bool
    heads: int
    mask: Optional[Tensor]
    dropout: float
    is_additive: bool = False
    scale: Optional[float] = None


def under_mask(
    compute: Callable[[Tensor | None], Tensor],
    options: Options,
    batch: int,
    queries: int,
    keys: int,
    dtype: torch.dtype,
) -> Tensor:
    """`compute` of what the mask adds to scores [batch, head, query, key]. A query that sees no key gets zeros."""
    mask = options.mask
    if mask is None:
        return compute(None)
    shape = (queries, keys) if options.use_time_mask else (batch, keys)
    name = "attn_mask" if options.use_time_mask else "key_padding_mask"
    if mask.shape != shape:
        raise RuntimeError(f"{name} must have the shape {shape}, not {tuple(mask.shape)}.")
    if options.is_additive and not mask.is_floating_point():
        raise RuntimeError(f"With mask_additive, {name} must hold floats to add to the scores, not {mask.dtype}.")
    term = mask.to(dtype) if options.is_additive else hiding(mask, dtype)
    term = term[None, None] if options.use_time_mask else term[:, None, None]
    is_blind = (term == -math.inf).all(-1, keepdim=True)
    return compute(term.masked_fill(is_blind, 0)).masked_fill(is_blind, 0)


def _split_heads(source: Tensor, projection: Projection, heads: int) -> Sequence[Tensor]:
    weight, bias, parts, _ = projection
    if len(weight) % (heads * parts):
        raise RuntimeError(f"A weight of {len(weight)} rows does not divide into {heads} heads of {parts} part(s).")
    projected = functional.linear(source, weight, bias).unflatten(2, (heads, parts, len(weight) // (heads * parts)))
    return [part.permute(1, 2, 0, 3) for part in (projected.unbind(3) if parts > 1 else [projected.squeeze(3)])]


def attention(
    query: Tensor, memory: Tensor | None, inputs: Sequence[Projection], output: Projection, options: Options
) -> Tensor:
    sources = (query, query if memory is None else memory)
    for tensor in sources:
        if tensor.dim() != 3 or tensor.shape[1] != query.shape[1]:
            raise RuntimeError(
                f"The inputs must be [position, batch, feature] with one batch size, not {tuple(tensor.shape)}."
            )
    q, k, v = (part for each in inputs for part in _split_heads(sources[each.of_memory], each, options.heads))
    scale = q.shape[3] ** -0.5 if options.scale is None else float(options.scale)
    dropout = dropout_rate(options.dropout, options.is_training)
    sizes = (len(q), q.shape[2], k.shape[2])
    context = under_mask(lambda term: attend(q, k, v, term, scale, dropout), options, *sizes, q.dtype)
    return functional.linear(context.permute(2, 0, 1, 3).flatten(2), output.weight, output.bias)


def normalize(query: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return FusedLayerNormAffineFunction.apply(query, weight, bias, weight.shape, NORM_EPS)


def add_residual(query: Tensor, result: Tensor, options: Options) -> Tensor:
    return query + functional.dropout(result, options.dropout, bool(options.is_training))
