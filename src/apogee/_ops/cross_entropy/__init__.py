"""Cross entropy, which keeps only the logits and two numbers a row for its backward."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.checks import check_float, check_labels
from apogee._ops.cross_entropy import launch, reference
from apogee._ops.define import Pass, can_read, define_op
from apogee._runtime.tensors import HALVES

OPTIONS = "float smoothing, int? ignored, float scale, float cap"
_REDUCTIONS = {"none": reference.NONE, "sum": reference.SUM, "mean": reference.MEAN}
MOST_CLASSES = 2**30  # the kernel counts them in 32 bits


def check(logits: Tensor, labels: Tensor, *options: Any) -> None:
    if logits.dim() != 2 or not 0 < logits.shape[1] <= MOST_CLASSES:
        raise RuntimeError(
            f"logits must have shape (rows, classes) with at least one class, up to 2^30, not {tuple(logits.shape)}."
        )
    check_float("logits", logits, logits.shape, logits.device)
    check_labels("labels", labels, logits.shape[:1], logits.device)


def check_range(logits: Any, labels: Tensor, ignored: int | None, classes: int | None = None) -> None:
    """Where the labels can be read. Elsewhere one that names no class gives NaN."""
    if can_read(labels):
        if classes is None:
            check(logits, labels)
            classes = logits.shape[1]
        wrong = ((labels < 0) | (labels >= classes)) & ~reference.is_ignored(labels, ignored)
        if wrong.any():
            raise IndexError(f"labels holds {int(labels[wrong][0])}, out of range for {classes} classes.")


def options_of(smoothing: float, ignored: int, scale: float, cap: float | None, reduction: str) -> tuple[Any, ...]:
    """The op's options from the arguments of the public functions."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}.")
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"softcap must be above 0 and finite, or None, not {cap}.")
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("logit_scale is a number, and gets no gradient. Multiply by a learned one yourself.")
    return float(smoothing), int(ignored), float(scale), float(cap or 0), _REDUCTIONS[reduction]


forward = Pass(
    "cross_entropy",
    f"(Tensor logits, Tensor labels, {OPTIONS}, int reduction) -> 3",
    reference.forward,
    launch.plan_forward,
    check,
)
backward = Pass(
    "cross_entropy_backward",
    f"(Tensor grad, Tensor logits, Tensor labels, Tensor log_sums, Tensor? count, {OPTIONS}) -> 1",
    reference.backward,
    launch.plan_backward,
    compiler_fuses=True,  # it can write the gradient over the logits, which an operator must not
)
overwrite = Pass(
    "cross_entropy_overwrite",
    f"(Tensor(a!) logits, Tensor labels, Tensor? grad, {OPTIONS}) -> 1",
    reference.overwrite,
    launch.plan_overwrite,
)


def _backward(wanted: Sequence[bool], *args: Any) -> Any:
    return backward(*args[:-1])[0], None


def _by_torch(logits: Tensor, labels: Tensor, smoothing: float, ignored: int | None, *others: Any) -> Tensor | None:
    """On a CPU, unless torch would round to 16 bits, or would let an ignored row's NaN into the gradient."""
    if smoothing or others[:2] != (1, 0) or logits.dtype in HALVES or not (can_read(labels) and can_read(logits)):
        return None
    unused = reference.is_ignored(labels, ignored).nonzero()[:, 0]
    if len(unused) == len(labels):  # torch 1.10 gives 0 as the mean of no rows
        return None
    if not math.isfinite(logits.detach().index_select(0, unused).sum()):
        return None
    reduction = next(name for name, code in _REDUCTIONS.items() if code == others[2])
    options: Any = dict(ignore_index=-1 if ignored is None else ignored, reduction=reduction)
    return torch.nn.functional.cross_entropy(logits, labels, **options)


cross_entropy = define_op(forward, _backward, by_torch=_by_torch)
