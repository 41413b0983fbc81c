"""Cross entropy over logits whose classes are cut among the ranks."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex.transformer import parallel_state
from apex.transformer._collectives import start_reduce
from apogee._ops import cross_entropy
from apogee._ops.cross_entropy.reference import NONE
from apogee._runtime import backend

# Elements that are widened at a time: on a CPU what its cache holds, on a GPU enough to hide the launches.
_SCRATCH = {"cpu": 2**18, "cuda": 2**24}


def _row_blocks(logits: Tensor) -> list[slice]:
    rows, classes = logits.shape
    if rows == 0 or backend.gpu_for(logits.device):  # the kernels need no scratch
        return [slice(None)]
    step = max(_SCRATCH.get(logits.device.type, _SCRATCH["cuda"]) // classes, 1)
    return [slice(first, first + step) for first in range(0, rows, step)]


def _measure(logits: Tensor, columns: Tensor, smooths: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Of this rank's part of each row: the peak, and below it the logsumexp and, if `smooths`, the mean."""
    options = (float(smooths), None, 1.0, 0.0, NONE)
    results: Any = [cross_entropy.forward(logits[rows], columns[rows], *options)[:2] for rows in _row_blocks(logits)]
    losses, log_sums = map(torch.cat, zip(*results))
    peak, log_mass = log_sums.unbind(1)
    return peak.masked_fill(log_mass == -math.inf, -math.inf), log_mass, log_mass - losses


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
        ids = target.reshape(-1).long() - parallel_state.get_tensor_model_parallel_rank() * width
        columns = ids.clamp(0, width - 1)
        elsewhere = columns != ids

        peak, log_mass, mean = _measure(logits, columns, bool(ctx.smoothing))
        largest = peak.clone()
        start_reduce(largest, group, dist.ReduceOp.MAX)()
        chosen, shift = logits.gather(1, columns[:, None]).squeeze(1) - largest, peak - largest
        logit_sum = (mean + shift) * width if ctx.smoothing else torch.zeros_like(shift)
        sums = torch.stack([(log_mass + shift).exp(), chosen.masked_fill(elsewhere, 0), logit_sum])
        start_reduce(sums, group)()

        log_mass = sums[0].log()
        ctx.save_for_backward(vocab_parallel_logits, largest, log_mass, chosen, columns, elsewhere)
        loss = log_mass - (1 - ctx.smoothing) * sums[1] - ctx.smoothing / classes * sums[2]
        return loss.view(target.shape).to(logits.dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> Any:
        given, largest, log_mass, chosen, columns, elsewhere = ctx.saved_tensors
        logits, share = given.reshape(-1, given.shape[-1]), ctx.smoothing / ctx.classes
        factor, log_sums = dloss.reshape(-1).to(largest.dtype), torch.stack([largest, log_mass], 1)

        def slopes(rows: slice) -> Any:
            options = (share * logits.shape[1], None, 1.0, 0.0)
            return cross_entropy.backward(factor[rows], logits[rows], columns[rows], log_sums[rows], None, *options)[0]

        blocks = _row_blocks(logits)
        grad = slopes(blocks[0]) if len(blocks) == 1 else logits.new_empty(logits.shape)
        for rows in blocks if len(blocks) > 1 else ():
            grad[rows] = slopes(rows)
        # The op took each row's column for the target of a whole vocabulary.
        at_column = (chosen - log_mass).exp() - share - (1 - ctx.smoothing) * (~elsewhere).to(factor.dtype)
        grad.scatter_(1, columns[:, None], (at_column * factor).to(grad.dtype)[:, None])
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
