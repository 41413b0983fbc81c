"""Apex's extension behind `apex.contrib.fmha`. The backward pass repeats the forward pass, with the same dropout."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.contrib.fmha._packed import packed_attention

_NO_DROPOUT = -1  # in place of a seed


def _attend(qkv: Tensor, seed: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int) -> tuple[Tensor, Tensor]:
    """The output and the leaf that it comes from. Both passes record a graph, so that torch picks the same kernel."""
    devices = [qkv.device.index] if qkv.is_cuda else []
    with torch.random.fork_rng(devices), torch.enable_grad():
        generator = torch.cuda.default_generators[devices[0]] if devices else torch.default_generator
        generator.manual_seed(max(int(seed), 0))
        leaf = qkv.detach().requires_grad_(not torch.is_inference_mode_enabled())
        return packed_attention(leaf, cu_seqlens, p_dropout, max_s, int(seed) != _NO_DROPOUT), leaf


def fwd(
    qkv: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, is_training: bool, is_nl: bool, zero_tensors: bool,
    generator: torch.Generator | None = None,
) -> list[Tensor]:  # fmt: skip
    """The output, and a tensor to give to `bwd`."""
    seed = torch.tensor(_NO_DROPOUT, device="cpu")
    if is_training and p_dropout > 0:
        device = qkv.device if generator is None else generator.device
        seed = torch.randint(2**62, (), generator=generator, device=device).cpu()
    return [_attend(qkv, seed, cu_seqlens, p_dropout, max_s)[0].detach(), seed]


def bwd(
    dout: Tensor, qkv: Tensor, softmax: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, zero_tensors: bool
) -> list[Tensor]:
    """The gradient of `qkv`, and an empty tensor where Apex returns scratch memory."""
    output, leaf = _attend(qkv, softmax, cu_seqlens, p_dropout, max_s)
    return [torch.autograd.grad(output, leaf, dout.reshape(output.shape))[0].contiguous(), qkv.new_empty(0)]


def bwd_nl(
    dout: Tensor, qkv: Tensor, softmax: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, zero_tensors: bool
) -> list[Tensor]:
    return [*bwd(dout, qkv, softmax, cu_seqlens, p_dropout, max_s, zero_tensors), qkv.new_empty(0)]
