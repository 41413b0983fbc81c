"""What surrounds the matrix products of attention: causal and masked softmax, and rotary embedding."""

from __future__ import annotations

import functools
from typing import Iterator

import torch
from torch import Tensor

from apogee.cli.bench.job import Job
from apogee.cli.bench.layers import layer_jobs, with_torch_peers
from apogee.nn.rope import fused_apply_rotary_pos_emb
from apogee.nn.softmax import scaled_masked_softmax, scaled_upper_triang_masked_softmax
from apogee.portable.softmax import future_keys

_SCALE = 0.125


def _torch_softmax(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (x * scale).masked_fill(mask, -10000.0).softmax(-1)


def _torch_rotary(t: Tensor, freqs: Tensor) -> Tensor:
    first, second = t.chunk(2, -1)
    return t * freqs.cos().to(t.dtype) + torch.cat([-second, first], -1) * freqs.sin().to(t.dtype)


def jobs(device: torch.device) -> Iterator[Job]:
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    leaf = functools.partial(torch.randn, dtype=dtype, device=device, requires_grad=True)
    size = torch.finfo(dtype).bits // 8
    batch, heads, length = (4, 16, 2048) if on_gpu else (2, 4, 256)
    scores, label = batch * heads * length**2 * size, f"{batch * heads}x{length}x{length}"

    def causal_inputs() -> tuple[Tensor, Tensor, float]:
        x = leaf(batch, heads, length, length)
        return x, future_keys(x), _SCALE

    def masked_inputs() -> tuple[Tensor, Tensor, float]:
        return leaf(batch, heads, length, length), torch.rand(batch, 1, length, length, device=device) < 0.2, _SCALE

    peers = with_torch_peers(scaled_upper_triang_masked_softmax, _torch_softmax, device)
    yield from layer_jobs("causal-softmax", label, peers, causal_inputs, scores * 7 // 2)  # half of each read is hidden
    peers = with_torch_peers(scaled_masked_softmax, _torch_softmax, device)
    yield from layer_jobs("masked-softmax", label, peers, masked_inputs, 5 * scores + batch * length**2)

    shape = torch.Size((4096, 8, 32, 128) if on_gpu else (256, 2, 8, 64))

    def rotary_inputs() -> tuple[Tensor, Tensor]:
        return leaf(shape), torch.randn(shape[0], 1, 1, shape[3], device=device)

    peers = with_torch_peers(fused_apply_rotary_pos_emb, _torch_rotary, device)
    yield from layer_jobs("rotary", "x".join(map(str, shape)), peers, rotary_inputs, 4 * shape.numel() * size)
