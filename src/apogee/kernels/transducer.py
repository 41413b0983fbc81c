"""The transducer loss in three kernels. They read the logits twice, write the gradient once, and copy nothing."""

from typing import Optional, Tuple

import triton
import triton.language as tl
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.sizing import power_of_two

_WIDEST_TILE, _CLASSES_PER_WARP = 2048, 512
_STRIP, _STRIP_WARPS = 128, 4  # one position for each thread


@triton.jit
def extent(sample, f_len_ptr, y_len_ptr, offsets_ptr, rows, frames, positions):
    """A sample's height and width in cells, its first row, the rows between its frames, and whether all is in range."""
    height = tl.load(f_len_ptr + sample).to(tl.int64)
    width = tl.load(y_len_ptr + sample).to(tl.int64) + 1
    sound = (height >= 1) & (height <= frames) & (width >= 1) & (width <= positions)
    if offsets_ptr is None:
        start = sample * frames * positions
        pitch = positions
    else:
        start = tl.load(offsets_ptr + sample - 1, sample > 0, other=0).to(tl.int64)
        stop = tl.load(offsets_ptr + sample).to(tl.int64)
        sound = sound & (start >= 0) & (stop >= start) & (stop <= rows) & (stop - start == height * width)
        pitch = width
    return height, width, start, pitch, sound


@Kernel
def transducer_edges_kernel(
    x_ptr, label_ptr, edges_ptr, f_len_ptr, y_len_ptr, offsets_ptr, rows, batch, frames, positions, blank,
    RAW: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0)
    sample, t, u = (cell // positions // frames).to(tl.int64), cell // positions % frames, cell % positions
    height, width, start, pitch, sound = extent(sample, f_len_ptr, y_len_ptr, offsets_ptr, rows, frames, positions)
    if sound & (t < height) & (u < width):
        row_ptr = x_ptr + (start + t * pitch + u) * CLASSES
        target = tl.load(label_ptr + sample * (positions - 1) + u, u < width - 1, other=0).to(tl.int64)
        known = (target >= 0) & (target < CLASSES)
        by_blank = tl.load(row_ptr + blank).to(FLOAT)
        by_label = tl.load(row_ptr + tl.where(known, target, 0)).to(FLOAT)
        shift, log_sum = tl.zeros((), FLOAT), tl.zeros((), FLOAT)
        if RAW:
            peak, total = tl.full((), float("-inf"), FLOAT), tl.zeros((), FLOAT)
            for first in range(0, CLASSES, BLOCK):
                columns = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
                logits = tl.load(row_ptr + columns, columns < CLASSES).to(FLOAT)
                logits = tl.where(columns < CLASSES, logits, float("-inf"))
                higher = tl.maximum(peak, tl.max(logits))
                shift = tl.where(higher == float("-inf"), 0.0, higher)
                total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift))
                peak = higher
            log_sum = tl.log(total)
        by_blank = (by_blank - shift - log_sum).to(x_ptr.dtype.element_ty).to(FLOAT)
        by_label = (by_label - shift - log_sum).to(x_ptr.dtype.element_ty).to(FLOAT)
        cells = batch.to(tl.int64) * frames * positions
        tl.store(edges_ptr + cell, by_blank)
        tl.store(edges_ptr + cells + cell, tl.where(known, by_label, float("nan")))
        tl.store(edges_ptr + 2 * cells + cell, shift)
        tl.store(edges_ptr + 3 * cells + cell, log_sum)


@triton.jit
def log_add(first, second):
    gap = tl.where(first == second, 0.0, tl.abs(first - second))  # two infinities have no difference
    return tl.maximum(first, second) + tl.log(1 + tl.exp(-gap))


@triton.jit
def chain(first_edge, first_sum, second_edge, second_sum):
    """Compose two maps of the form s -> log_add(s + edge, sum)."""
    return first_edge + second_edge, log_add(first_sum + second_edge, second_sum)


@Kernel
def transducer_lattice_kernel(
    edges_ptr, sums_ptr, f_len_ptr, y_len_ptr, offsets_ptr, rows, batch, frames, positions, STRIP: tl.constexpr
):
    """One program for each sample's alpha, and one for its beta, which is the same walk from the opposite corner.

    A strip of positions moves through the frames in registers. Only its last column reaches the next strip
    through memory, behind a barrier.
    """
    FLOAT: tl.constexpr = sums_ptr.dtype.element_ty
    sample, is_beta = (tl.program_id(0) // 2).to(tl.int64), tl.program_id(0) % 2
    height, width, _, _, sound = extent(sample, f_len_ptr, y_len_ptr, offsets_ptr, rows, frames, positions)
    cells = batch.to(tl.int64) * frames * positions
    origin = sample * frames * positions
    sums_ptr += is_beta * cells
    if sound:
        corner = origin + is_beta * ((height - 1) * positions + width - 1)
        across = 1 - 2 * is_beta
        down = across * positions
        # An edge's score lies with the cell that it leaves: the previous one for alpha, the present one for beta.
        blanks_ptr = edges_ptr - (1 - is_beta) * positions
        labels_ptr = edges_ptr + cells - (1 - is_beta)
        for first in range(0, width.to(tl.int32), STRIP):
            lanes = first + tl.arange(0, STRIP)
            live = lanes < width
            has_label, at_seam = live & (lanes > 0), (lanes == first) & (lanes > 0)
            cell = corner + across * lanes
            sums = tl.where(lanes == 0, 0.0, float("-inf")).to(FLOAT)
            by_blank = tl.load(blanks_ptr + cell, live & (is_beta == 1), other=0.0)
            by_label = tl.load(labels_ptr + cell, has_label, other=0.0)
            seam = tl.load(sums_ptr + cell - across, at_seam, other=0.0)
            for step in range(height.to(tl.int32)):
                # The next frame's loads are under way during this frame's scan.
                more = step + 1 < height
                next_blank = tl.load(blanks_ptr + cell + down, live & more, other=0.0)
                next_label = tl.load(labels_ptr + cell + down, has_label & more, other=0.0)
                next_seam = tl.load(sums_ptr + cell + down - across, at_seam & more, other=0.0)
                sums += by_blank
                if first > 0:
                    sums = tl.where(at_seam, log_add(sums, seam + by_label), sums)
                sums = tl.associative_scan((by_label, sums), 0, chain)[1]
                tl.store(sums_ptr + cell, sums, live)
                cell += down
                by_blank, by_label, seam = next_blank, next_label, next_seam
            tl.debug_barrier()
    else:
        tl.store(sums_ptr + origin, tl.full((), float("nan"), FLOAT))


@triton.jit
def owner(row, offsets_ptr, batch, frames, positions):
    """The sample that a row belongs to. Spare rows at the end of a packed tensor go to the last one."""
    if offsets_ptr is None:
        sample = row // positions // frames
    else:
        sample, last = row * 0, batch - 1
        while sample < last:
            middle = (sample + last) // 2
            later = tl.load(offsets_ptr + middle) <= row
            sample, last = tl.where(later, middle + 1, sample), tl.where(later, last, middle)
    return sample.to(tl.int64)


@Kernel
def transducer_gradient_kernel(
    grad_ptr, grad_stride, x_ptr, label_ptr, edges_ptr, sums_ptr, result_ptr,
    f_len_ptr, y_len_ptr, offsets_ptr, rows, batch, frames, positions, blank,
    SOFTMAX: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    sample = owner(row, offsets_ptr, batch, frames, positions)
    height, width, start, pitch, sound = extent(sample, f_len_ptr, y_len_ptr, offsets_ptr, rows, frames, positions)
    index, pitch = (row - start).to(tl.int32), tl.where(sound, pitch, 1).to(tl.int32)
    t, u = index // pitch, index % pitch
    x_ptr += row.to(tl.int64) * CLASSES
    result_ptr += row.to(tl.int64) * CLASSES
    if sound & (index >= 0) & (t < height) & (u < width):
        cells = batch.to(tl.int64) * frames * positions
        cell = (sample * frames + t) * positions + u
        betas_ptr = sums_ptr + cells
        emits, continues = u < width - 1, t < height - 1
        target = tl.load(label_ptr + sample * (positions - 1) + u, emits, other=0).to(tl.int32)
        grad = tl.load(grad_ptr + sample * grad_stride).to(FLOAT)
        alpha, whole = tl.load(sums_ptr + cell), tl.load(betas_ptr + sample * frames * positions)
        after_blank = tl.load(betas_ptr + cell + positions, continues, other=0.0)
        after_blank = tl.where(continues | (u == width - 1), after_blank, float("-inf"))
        after_label = tl.load(betas_ptr + cell + 1, emits, other=float("-inf"))
        by_blank = grad * tl.exp(alpha + after_blank - whole + tl.load(edges_ptr + cell))
        by_label = grad * tl.exp(alpha + after_label - whole + tl.load(edges_ptr + cells + cell))
        by_label = tl.where(emits, by_label, 0.0)
        shift, log_sum = tl.load(edges_ptr + 2 * cells + cell), tl.load(edges_ptr + 3 * cells + cell)
        for first in range(0, CLASSES, BLOCK):
            columns = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
            result = -(tl.where(columns == blank, by_blank, 0.0) + tl.where(columns == target, by_label, 0.0))
            if SOFTMAX:
                logits = tl.load(x_ptr + columns, columns < CLASSES).to(FLOAT)
                result += tl.exp(logits - shift - log_sum) * (by_blank + by_label)
            tl.store(result_ptr + columns, result.to(result_ptr.dtype.element_ty), columns < CLASSES)
    else:
        fill = (tl.zeros((BLOCK,), FLOAT) + tl.where(sound, 0.0, float("nan"))).to(result_ptr.dtype.element_ty)
        for first in range(0, CLASSES, BLOCK):
            columns = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
            tl.store(result_ptr + columns, fill, columns < CLASSES)


def _samples(f_len: Tensor, y_len: Tensor, offsets: Optional[Tensor], rows: int, edges: Tensor) -> tuple:
    offsets = None if offsets is None else offsets.contiguous()
    return (f_len.contiguous(), y_len.contiguous(), offsets, rows, *edges.shape[1:])


def _tile(classes: int) -> Tuple[int, int]:
    block = min(power_of_two(classes), _WIDEST_TILE)
    return block, max(block // _CLASSES_PER_WARP, 1)


def edge_scores(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Optional[Tensor], frames: int, blank: int,
    raw: bool,
) -> Tensor:  # fmt: skip
    edges = x.new_empty((4, label.shape[0], frames, label.shape[1] + 1), dtype=compute_dtype([x.dtype]))
    block, warps = _tile(x.shape[-1])
    args = (x.contiguous(), label.contiguous(), edges, *_samples(f_len, y_len, offsets, x.shape[0], edges), blank)
    constants = (raw, x.shape[-1], block, triton_dtype(x.dtype))
    transducer_edges_kernel.launch(edges.numel() // 4, x.device, *args, *constants, warps=warps)
    return edges


def path_sums(edges: Tensor, f_len: Tensor, y_len: Tensor, offsets: Optional[Tensor], rows: int) -> Tensor:
    sums = edges.new_zeros((2, *edges.shape[1:]))
    args = (edges, sums, *_samples(f_len, y_len, offsets, rows, edges), _STRIP)
    transducer_lattice_kernel.launch(2 * edges.shape[1], edges.device, *args, warps=_STRIP_WARPS)
    return sums


def gradient(
    grad: Tensor, x: Tensor, edges: Tensor, sums: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor,
    offsets: Optional[Tensor], blank: int, through_softmax: bool,
) -> Tensor:  # fmt: skip
    result, classes = x.new_empty(x.shape), x.shape[-1]
    block, warps = _tile(classes)
    tensors = (x.contiguous(), label.contiguous(), edges.contiguous(), sums.contiguous(), result)
    args = (grad, grad.stride(0), *tensors, *_samples(f_len, y_len, offsets, x.shape[0], edges), blank)
    constants = (through_softmax, classes, block, triton_dtype(x.dtype))
    transducer_gradient_kernel.launch(x.numel() // classes, x.device, *args, *constants, warps=warps)
    return result
