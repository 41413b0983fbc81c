"""Cross entropy in one read of the logits, and its gradient in one read and one write.

A row of odd width starts at any address. So each row is split into an aligned body, which gets 128-bit accesses,
and the ragged ends on either side of it.
"""

from typing import Optional, Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.scalars import scalar

_ALIGNMENT = tl.constexpr(64)  # elements; whole cache lines, so that neighbouring tiles share none
_LOADS = tl.constexpr(4)  # of 128 bits, that each thread has in flight
_NARROW, _WIDE = 2048, 65536  # the widths at which a row gets more warps
_BACKWARD_WARPS = 8


@triton.jit
def exp(x):
    """In float32, tl.exp spends several more instructions on subnormal results."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def split_row(start, width):
    """The offset of the aligned body of the row at `start`, the columns before the body, and the columns in it."""
    body_start = (start + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT
    head = tl.minimum(body_start - start, width)
    return body_start, head, (width - head) // _ALIGNMENT * _ALIGNMENT


@triton.jit
def end_columns(head, body):
    """The columns outside the body, followed by some beyond the row."""
    lanes = tl.arange(0, 2 * _ALIGNMENT)
    return tl.where(lanes < head, lanes, lanes + body)


@triton.jit
def is_padded(label, padding):
    return tl.program_id(0) < 0 if padding is None else label == padding


@triton.jit
def finite_shift(peak):
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def load_tile(pointer, lanes, left, FLOAT: tl.constexpr):
    """A tile's logits, with -inf beyond the `left` that remain, and each thread's sum of them."""
    if left is None:
        x = tl.load(pointer + lanes).to(FLOAT)
        sums = tl.sum(x, 1)
    else:
        x = tl.load(pointer + lanes, lanes < left, other=0.0).to(FLOAT)
        sums = tl.sum(x, 1)
        x = tl.where(lanes < left, x, float("-inf"))
    return x, sums


@triton.jit
def absorb(peaks, masses, sums, pointer, left, THREADS: tl.constexpr, VECTOR: tl.constexpr, FLOAT: tl.constexpr):
    """Add four tiles to each thread's own running maximum and sums, which costs one exp more than they have logits."""
    lanes = tl.arange(0, THREADS)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    a, a_sums = load_tile(pointer, lanes, left, FLOAT)
    b, b_sums = load_tile(pointer, lanes + THREADS * VECTOR, left, FLOAT)
    c, c_sums = load_tile(pointer, lanes + 2 * THREADS * VECTOR, left, FLOAT)
    d, d_sums = load_tile(pointer, lanes + 3 * THREADS * VECTOR, left, FLOAT)
    new_peaks = tl.maximum(peaks, tl.max(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)), 1))
    shifts = finite_shift(new_peaks)
    shift = shifts[:, None]
    terms = exp(a - shift) + exp(b - shift) + exp(c - shift) + exp(d - shift)
    return new_peaks, masses * exp(peaks - shifts) + tl.sum(terms, 1), sums + (a_sums + b_sums + c_sums + d_sums)


@Kernel
def cross_entropy_kernel(
    logits_ptr, labels_ptr, losses_ptr, log_sums_ptr, width, stride, smoothing_arg, padding,
    THREADS: tl.constexpr, VECTOR: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    STEP: tl.constexpr = _LOADS * THREADS * VECTOR
    row = tl.program_id(0).to(tl.int64)
    start = row * stride
    body_start, head, body = split_row(start, width)
    columns = end_columns(head, body)
    ends = tl.load(logits_ptr + start + columns, columns < width, other=0.0)
    label = tl.load(labels_ptr + row)
    valid, padded = (label >= 0) & (label < width), is_padded(label, padding)
    chosen = tl.load(logits_ptr + start + label, valid, other=0.0)

    peaks = tl.full((THREADS,), float("-inf"), FLOAT)
    masses, sums = tl.zeros((THREADS,), FLOAT), tl.zeros((THREADS,), FLOAT)
    whole = body // STEP * STEP
    for offset in range(0, whole, STEP):
        peaks, masses, sums = absorb(
            peaks, masses, sums, logits_ptr + body_start + offset, None, THREADS, VECTOR, FLOAT
        )
    left = (body - whole).to(tl.int32)
    peaks, masses, sums = absorb(peaks, masses, sums, logits_ptr + body_start + whole, left, THREADS, VECTOR, FLOAT)

    mean = (tl.sum(sums) + tl.sum(ends.to(FLOAT))) / width
    ends = tl.where(columns < width, ends.to(FLOAT), float("-inf"))
    peak = finite_shift(tl.maximum(tl.max(peaks), tl.max(ends)))
    log_mass = tl.log(tl.sum(masses * exp(peaks - peak)) + tl.sum(exp(ends - peak)))
    smoothing = scalar(smoothing_arg, FLOAT)
    smoothed = tl.where(smoothing != 0, smoothing * (peak - mean), 0.0)
    loss = log_mass + (1 - smoothing) * (peak - chosen.to(FLOAT)) + smoothed
    tl.store(losses_ptr + row, tl.where(padded, 0.0, tl.where(valid, loss, float("nan"))))
    tl.store(log_sums_ptr + 2 * row, peak)
    tl.store(log_sums_ptr + 2 * row + 1, log_mass)


@triton.jit
def store_gradient(source, target, mask, is_label, peak, log_mass, factor, padded, on_label, off_label):
    x = tl.load(source, mask, other=0.0).to(peak.dtype)
    slopes = exp((x - peak) - log_mass) - tl.where(is_label, on_label, off_label)
    tl.store(target, tl.where(padded, 0.0, factor * slopes), mask)


@Kernel
def cross_entropy_backward_kernel(
    grad_ptr, logits_ptr, log_sums_ptr, labels_ptr, result_ptr, width, stride, grad_stride, tiles,
    on_label_arg, off_label_arg, padding, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """`stride` is None where the logits are contiguous, and so aligned as the result is."""
    row, tile = (tl.program_id(0) // tiles).to(tl.int64), (tl.program_id(0) % tiles).to(tl.int64)
    body_start, head, body = split_row(row * width, width)
    if stride is not None:
        logits_ptr += row * (stride - width)
    label = tl.load(labels_ptr + row)
    peak, log_mass = tl.load(log_sums_ptr + 2 * row), tl.load(log_sums_ptr + 2 * row + 1)
    factor = tl.where((label >= 0) & (label < width), tl.load(grad_ptr + row * grad_stride).to(FLOAT), float("nan"))
    padded = is_padded(label, padding)
    on_label, off_label = scalar(on_label_arg, FLOAT), scalar(off_label_arg, FLOAT)

    lanes = tl.arange(0, BLOCK)
    offsets = body_start + tile * BLOCK + lanes
    inside = lanes < (tl.minimum(body - tile * BLOCK, BLOCK) // _ALIGNMENT).to(tl.int32) * _ALIGNMENT
    is_label = lanes == tl.minimum(tl.maximum(label - head - tile * BLOCK, -1), BLOCK).to(tl.int32)
    store_gradient(
        logits_ptr + offsets, result_ptr + offsets, inside, is_label,
        peak, log_mass, factor, padded, on_label, off_label,
    )  # fmt: skip
    if tile == tiles - 1:
        columns = end_columns(head, body)
        ends = row * width + columns
        store_gradient(
            logits_ptr + ends, result_ptr + ends, columns < width, columns == label,
            peak, log_mass, factor, padded, on_label, off_label,
        )  # fmt: skip


def _with_dense_rows(logits: Tensor) -> Tensor:
    return logits if logits.stride(1) == 1 else logits.contiguous()


def forward(logits: Tensor, labels: Tensor, smoothing: float, padding: Optional[int]) -> Tuple[Tensor, Tensor]:
    logits, dtype = _with_dense_rows(logits), compute_dtype([logits.dtype])
    rows, width = logits.shape
    losses, log_sums = logits.new_empty(rows, dtype=dtype), logits.new_empty((rows, 2), dtype=dtype)
    warps = 1 if width <= _NARROW else 4 if width <= _WIDE else 8
    cross_entropy_kernel.launch(
        rows, logits.device, logits, labels.contiguous(), losses, log_sums, width, logits.stride(0), smoothing, padding,
        32 * warps, 16 // logits.element_size(), triton_dtype(dtype), warps=warps, double=dtype is torch.float64,
    )  # fmt: skip
    return losses, log_sums


def backward(
    grad: Tensor, logits: Tensor, log_sums: Tensor, labels: Tensor, smoothing: float, padding: Optional[int]
) -> Tensor:
    logits, dtype = _with_dense_rows(logits), log_sums.dtype
    rows, width = logits.shape
    result = logits.new_empty(rows, width)
    warps = 1 if width <= _NARROW else _BACKWARD_WARPS
    block = 32 * warps * _LOADS.value * 16 // logits.element_size()
    tiles, off_label = -(-width // block), smoothing / width
    cross_entropy_backward_kernel.launch(
        rows * tiles, logits.device, grad, logits, log_sums.contiguous(), labels.contiguous(), result,
        width, None if logits.is_contiguous() else logits.stride(0), grad.stride(0), tiles,
        1 - smoothing + off_label, off_label, padding, block, triton_dtype(dtype),
        warps=warps, double=dtype is torch.float64,
    )  # fmt: skip
    return result
