"""Cross entropy over logits whose classes are cut among the ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex.transformer import parallel_state
from apex.transformer._collectives import start_reduce
from apogee._runtime.tensors import compute_dtype

# Elements that are widened at a time: on a CPU what its cache holds, on a GPU enough to hide the launches.
_SCRATCH = {"cpu": 2**18, "cuda": 2**24}


def _row_blocks(logits: Tensor) -> list[slice]:
    rows, classes = logits.shape
    step = max(_SCRATCH.get(logits.device.type, _SCRATCH["cuda"]) // classes, 1)
    return [slice(first, first + step) for first in range(0, rows, step)]


class _VocabParallelCrossEntropy(torch.autograd.Function):
    """Backward computes the softmax again, so the logits themselves are all that is kept at their size."""

    @staticmethod
    def forward(ctx: Any, vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
        group, width = parallel_state.get_tensor_model_parallel_group(), vocab_parallel_logits.shape[-1]
        classes = width * parallel_state.get_tensor_model_parallel_world_size()
        if label_smoothing and classes == 1:
            raise AssertionError("label_smoothing needs more than one class.")
        ctx.smoothing = label_smoothing and label_smoothing * classes / (classes - 1)
        ctx.classes = classes
        logits = vocab_parallel_logits.reshape(-1, width)
        ids = target.reshape(-1, 1).long() - parallel_state.get_tensor_model_parallel_rank() * width
        column = ids.clamp(0, width - 1)
        elsewhere = column != ids

        largest = logits.amax(1, keepdim=True).to(compute_dtype([logits.dtype]))
        start_reduce(largest, group, dist.ReduceOp.MAX)()
        sums = largest.new_zeros(3, *largest.shape)
        exp_sum, of_target, logit_sum = sums
        of_target.copy_(logits.gather(1, column) - largest).masked_fill_(elsewhere, 0)
        for rows in _row_blocks(logits):
            shifted = logits[rows] - largest[rows]
            if ctx.smoothing:
                torch.sum(shifted, 1, keepdim=True, out=logit_sum[rows])
            torch.sum(shifted.exp_(), 1, keepdim=True, out=exp_sum[rows])
        start_reduce(sums, group)()

        ctx.save_for_backward(vocab_parallel_logits, largest, exp_sum, column, elsewhere)
        loss = exp_sum.log() - (1 - ctx.smoothing) * of_target - ctx.smoothing / classes * logit_sum
        return loss.view(target.shape).to(logits.dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> Any:
        given, largest, exp_sum, column, elsewhere = ctx.saved_tensors
        logits = given.reshape(-1, given.shape[-1])
        grad = logits.new_empty(logits.shape)
        # Every term is held times exp_sum, so that one product normalizes, scales and rounds.
        at_target = (exp_sum * (ctx.smoothing - 1)).masked_fill_(elsewhere, 0)
        everywhere, factor = exp_sum * (ctx.smoothing / ctx.classes), dloss.reshape(-1, 1) / exp_sum
        for rows in _row_blocks(logits):
            terms = (logits[rows] - largest[rows]).exp_().scatter_add_(1, column[rows], at_target[rows])
            if ctx.smoothing:
                terms -= everywhere[rows]
            torch.mul(terms, factor[rows], out=grad[rows])
        return grad.view(given.shape), None, None


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The loss of each position, the same on all ranks. `target` holds ids of the whole vocabulary.

    Smoothing gives the target 1 - label_smoothing, and the other classes the rest; torch spreads it over all classes.
    There is no ignore index: the caller masks the loss of a target that is out of range.
    """
    shape = vocab_parallel_logits.shape
    if not 0 <= label_smoothing < 1:
        raise AssertionError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
    if not shape or shape[-1] == 0 or shape[:-1] != target.shape:
        raise RuntimeError(f"Logits of shape {tuple(shape)} do not fit a target of shape {tuple(target.shape)}.")
    if target.is_floating_point() or not vocab_parallel_logits.is_floating_point():
        raise TypeError(f"Expected floating logits and integer ids, not {vocab_parallel_logits.dtype}, {target.dtype}.")
    return _VocabParallelCrossEntropy.apply(vocab_parallel_logits, target, label_smoothing)
