"""GroupNorm on channels-last data, which is a matrix of positions by channels for each sample.

Each direction has three stages. A program of the first sums a patch of that matrix by channel, so its loads need not
line up with the groups. The second folds those sums in float64, in a fixed order. The third writes the result, from
the last patch to the first, because the end of the data is still in the L2 cache.
"""

from typing import Any, NamedTuple, Optional, Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.scalars import load_parameter, scalar
from apogee.kernels.sizing import power_of_two


class Shape(NamedTuple):
    tile: int  # elements that a program handles at once, if they are 16 bits wide
    steps: int  # tiles in a patch
    warps: int


MOMENTS_SHAPE = Shape(tile=1024, steps=16, warps=4)
OUTPUT_SHAPE = Shape(tile=4096, steps=2, warps=4)
SUMS_SHAPE = Shape(tile=2048, steps=16, warps=4)
INPUT_GRAD_SHAPE = Shape(tile=2048, steps=2, warps=4)
MAX_COLUMNS = 64
_FOLD_TILE = 512
_PARAMETER_COLUMNS = 4


@triton.jit
def locate(program, positions, C: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr):
    """A patch's sample, its band of rows among all samples' bands, its first element, its height and its channels."""
    across = (C + COLUMNS - 1) // COLUMNS
    band, bands = program // across, (positions - 1) // SPAN + 1
    sample = (band // bands).to(tl.int64)
    top = (band % bands).to(tl.int64) * SPAN
    channels = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    height = tl.minimum(positions - top, SPAN).to(tl.int32)
    return sample, band.to(tl.int64), (sample * positions + top) * C, height, channels


@triton.jit
def tile_at(row, height, channels, C: tl.constexpr, ROWS: tl.constexpr):
    rows = row + tl.arange(0, ROWS)[:, None]
    return rows.to(tl.int64) * C + channels, (rows < height) & (channels < C)


@triton.jit
def load_group_pairs(pairs_ptr, sample, channels, C: tl.constexpr, G: tl.constexpr):
    pairs_ptr += 2 * (sample * G + tl.minimum(channels // (C // G), G - 1))
    return tl.load(pairs_ptr), tl.load(pairs_ptr + 1)


@triton.jit
def store_partials(partials_ptr, band, channels, first, second, C: tl.constexpr):
    partials_ptr += band * 2 * C + channels
    tl.store(partials_ptr, first, channels < C)
    tl.store(partials_ptr + C, second, channels < C)


@triton.jit
def load_partials(partials_ptr, bands, channels, mask, C: tl.constexpr):
    partials_ptr += bands.to(tl.int64) * 2 * C + channels
    first, second = tl.load(partials_ptr, mask, other=0.0), tl.load(partials_ptr + C, mask, other=0.0)
    return first.to(tl.float64), second.to(tl.float64)


@triton.jit
def column_sums(values):
    return tl.sum(values, 0)[None, :]


@triton.jit
def grad_before_activation(grad, normed, weight, bias, SILU: tl.constexpr):
    if SILU:
        affine = normed * weight + bias
        gate = tl.sigmoid(affine)
        grad *= gate * (1 + affine * (1 - gate))
    return grad


@Kernel
def group_moments_kernel(
    x_ptr, partials_ptr, positions,
    C: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    _, band, start, height, channels = locate(tl.program_id(0), positions, C, COLUMNS, SPAN)
    offsets, mask = tile_at(0, height, channels, C, ROWS)
    x = tl.load(x_ptr + start + offsets, mask, other=0.0).to(FLOAT)
    # Squares are taken about the first tile's mean, so that a large mean cancels nothing.
    pivot = column_sums(x) / tl.minimum(height, ROWS)
    total = tl.where(mask, x - pivot, 0.0)
    squares = total * total
    for row in tl.range(ROWS, height, ROWS, loop_unroll_factor=3):
        offsets, mask = tile_at(row, height, channels, C, ROWS)
        centred = tl.where(mask, tl.load(x_ptr + start + offsets, mask).to(FLOAT) - pivot, 0.0)
        total += centred
        squares += centred * centred
    shift = column_sums(total) / height
    store_partials(partials_ptr, band, channels, pivot + shift, column_sums(squares) - shift * shift * height, C)


@Kernel
def group_statistics_kernel(
    partials_ptr, stats_ptr, positions, bands, eps,
    C: tl.constexpr, G: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    partials_ptr += program // G * bands * 2 * C + program % G * (C // G)
    pivot = tl.load(partials_ptr).to(tl.float64)
    total, squares = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for first in range(0, bands * (C // G), TILE):
        lanes = first + tl.arange(0, TILE)
        band = lanes // (C // G)
        mean, spread = load_partials(partials_ptr, band, lanes % (C // G), band < bands, C)
        height = tl.where(band < bands, tl.minimum(positions - band.to(tl.int64) * SPAN, SPAN), 0).to(tl.float64)
        total += height * (mean - pivot)
        squares += spread + height * (mean - pivot) * (mean - pivot)
    count = scalar(positions, tl.float64) * (C // G)
    shift = tl.sum(total) / count
    variance = tl.sum(squares) / count - shift * shift
    tl.store(stats_ptr + 2 * program, pivot + shift)
    tl.store(stats_ptr + 2 * program + 1, 1 / tl.sqrt(tl.where(variance < 0, 0.0, variance) + scalar(eps, tl.float64)))


@Kernel
def group_output_kernel(
    x_ptr, weight_ptr, bias_ptr, stats_ptr, y_ptr, G: tl.constexpr, SILU: tl.constexpr, positions,
    C: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    sample, _, start, height, channels = locate(tl.num_programs(0) - 1 - tl.program_id(0), positions, C, COLUMNS, SPAN)
    mean, rstd = load_group_pairs(stats_ptr, sample, channels, C, G)
    scale = rstd * load_parameter(weight_ptr, channels, 1.0, C, FLOAT)
    bias = load_parameter(bias_ptr, channels, 0.0, C, FLOAT)
    for row in range(0, height, ROWS):
        offsets, mask = tile_at(row, height, channels, C, ROWS)
        y = (tl.load(x_ptr + start + offsets, mask, eviction_policy="evict_first").to(FLOAT) - mean) * scale + bias
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(y_ptr + start + offsets, y, mask)


@Kernel
def group_grad_sums_kernel(
    grad_ptr, x_ptr, weight_ptr, bias_ptr, stats_ptr, partials_ptr, G: tl.constexpr, SILU: tl.constexpr, positions,
    C: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    sample, band, start, height, channels = locate(tl.program_id(0), positions, C, COLUMNS, SPAN)
    mean, rstd = load_group_pairs(stats_ptr, sample, channels, C, G)
    weight = load_parameter(weight_ptr, channels, 1.0, C, FLOAT)
    bias = load_parameter(bias_ptr, channels, 0.0, C, FLOAT)
    total, product = tl.zeros((ROWS, COLUMNS), FLOAT), tl.zeros((ROWS, COLUMNS), FLOAT)
    for row in tl.range(0, height, ROWS, loop_unroll_factor=2):
        offsets, mask = tile_at(row, height, channels, C, ROWS)
        x = tl.load(x_ptr + start + offsets, mask).to(FLOAT)
        grad = tl.load(grad_ptr + start + offsets, mask, other=0.0).to(FLOAT)
        normed = tl.where(mask, (x - mean) * rstd, 0.0)
        grad = grad_before_activation(grad, normed, weight, bias, SILU)
        total += grad
        product += grad * normed
    store_partials(partials_ptr, band, channels, column_sums(total), column_sums(product), C)


@triton.jit
def fold_parameter_grads(
    partials_ptr, weight_grad_ptr, bias_grad_ptr, bands,
    C: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    totals, products = tl.zeros((ROWS, COLUMNS), tl.float64), tl.zeros((ROWS, COLUMNS), tl.float64)
    for first in range(0, bands, ROWS):
        band = first + tl.arange(0, ROWS)[:, None]
        total, product = load_partials(partials_ptr, band, channels, (band < bands) & (channels < C), C)
        totals += total
        products += product
    if weight_grad_ptr is not None:
        tl.store(weight_grad_ptr + channels, column_sums(products).to(FLOAT), channels < C)
    if bias_grad_ptr is not None:
        tl.store(bias_grad_ptr + channels, column_sums(totals).to(FLOAT), channels < C)


@triton.jit
def fold_group_means(
    program, partials_ptr, weight_ptr, means_ptr, positions, bands,
    C: tl.constexpr, G: tl.constexpr, TILE: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    partials_ptr += (program // G).to(tl.int64) * bands * 2 * C
    totals, products = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for first in range(0, bands * (C // G), TILE):
        lanes = first + tl.arange(0, TILE)
        band, channels = lanes // (C // G), program % G * (C // G) + lanes % (C // G)
        total, product = load_partials(partials_ptr, band, channels, band < bands, C)
        weight = load_parameter(weight_ptr, channels, 1.0, C, FLOAT).to(tl.float64)
        totals += total * weight
        products += product * weight
    count = scalar(positions, tl.float64) * (C // G)
    tl.store(means_ptr + 2 * program.to(tl.int64), tl.sum(totals) / count)
    tl.store(means_ptr + 2 * program.to(tl.int64) + 1, tl.sum(products) / count)


@Kernel
def group_grad_fold_kernel(
    partials_ptr, weight_ptr, means_ptr, weight_grad_ptr, bias_grad_ptr, samples, positions, bands,
    C: tl.constexpr, G: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Two small jobs share a launch: the first programs fold by channel, the others by sample and group."""
    group = tl.program_id(0) - (C + COLUMNS - 1) // COLUMNS
    if group < 0:
        fold_parameter_grads(
            partials_ptr, weight_grad_ptr, bias_grad_ptr, samples * bands, C, COLUMNS, TILE // COLUMNS, FLOAT
        )
    else:
        fold_group_means(group, partials_ptr, weight_ptr, means_ptr, positions, bands, C, G, TILE, FLOAT)


@Kernel
def group_input_grad_kernel(
    grad_ptr, x_ptr, weight_ptr, bias_ptr, stats_ptr, means_ptr, x_grad_ptr, G: tl.constexpr, SILU: tl.constexpr,
    positions, C: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    sample, _, start, height, channels = locate(tl.num_programs(0) - 1 - tl.program_id(0), positions, C, COLUMNS, SPAN)
    mean, rstd = load_group_pairs(stats_ptr, sample, channels, C, G)
    mean_grad, mean_product = load_group_pairs(means_ptr, sample, channels, C, G)
    weight = load_parameter(weight_ptr, channels, 1.0, C, FLOAT)
    bias = load_parameter(bias_ptr, channels, 0.0, C, FLOAT)
    for row in range(0, height, ROWS):
        offsets, mask = tile_at(row, height, channels, C, ROWS)
        x = tl.load(x_ptr + start + offsets, mask, eviction_policy="evict_first").to(FLOAT)
        grad = tl.load(grad_ptr + start + offsets, mask, eviction_policy="evict_first").to(FLOAT)
        normed = (x - mean) * rstd
        grad = grad_before_activation(grad, normed, weight, bias, SILU)
        tl.store(x_grad_ptr + start + offsets, (grad * weight - mean_grad - normed * mean_product) * rstd, mask)


class _Patches:
    """How one stage cuts `x` into patches, one for each program."""

    def __init__(self, shape: Shape, x: Tensor, dtype: torch.dtype) -> None:
        samples, channels = x.shape[:2]
        self.positions = x.numel() // (samples * channels)
        columns = min(power_of_two(channels), MAX_COLUMNS)
        # Wider types, and rows that allow no vector loads, take more registers for each element.
        tile = shape.tile * 2 // (x.element_size() if dtype is torch.float32 and channels % 8 == 0 else 8)
        rows = max(tile // columns, 1)
        self.span = shape.steps * max(shape.tile // columns, 1)
        self.bands = -(-self.positions // self.span)
        self._programs = samples * self.bands * -(-channels // columns)
        self._geometry = (self.positions, channels, columns, rows, self.span, triton_dtype(dtype))
        self._device, self._warps = x.device, shape.warps

    def launch(self, kernel: Kernel, *args: Any) -> None:
        kernel.launch(self._programs, self._device, *args, *self._geometry, warps=self._warps)


def forward(
    x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], groups: int, eps: float, silu: bool
) -> Tuple[Tensor, Tensor]:
    dtype = compute_dtype(given.dtype for given in (x, weight, bias) if given is not None)
    samples, channels = x.shape[:2]
    patches = _Patches(MOMENTS_SHAPE, x, dtype)
    partials = x.new_empty(samples * patches.bands * 2 * channels, dtype=dtype)
    patches.launch(group_moments_kernel, x, partials)
    stats, y = partials.new_empty(2 * samples * groups), torch.empty_like(x)
    args = (partials, stats, patches.positions, patches.bands, eps, channels, groups, patches.span, _FOLD_TILE)
    group_statistics_kernel.launch(samples * groups, x.device, *args, warps=4, double=True)
    _Patches(OUTPUT_SHAPE, x, dtype).launch(group_output_kernel, x, weight, bias, stats, y, groups, silu)
    return y, stats


def backward(
    grad: Tensor, x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], stats: Tensor, groups: int, silu: bool
) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    samples, channels = x.shape[:2]
    inputs = (grad.movedim(1, -1).contiguous(), x, weight, bias, stats)
    patches = _Patches(SUMS_SHAPE, x, stats.dtype)
    partials = stats.new_empty(samples * patches.bands * 2 * channels)
    patches.launch(group_grad_sums_kernel, *inputs, partials, groups, silu)
    means, x_grad = torch.empty_like(stats), torch.empty_like(x)
    weight_grad, bias_grad = (None if given is None else torch.empty_like(given) for given in (weight, bias))
    group_grad_fold_kernel.launch(
        -(-channels // _PARAMETER_COLUMNS) + samples * groups, x.device,
        partials, weight, means, weight_grad, bias_grad, samples, patches.positions, patches.bands,
        channels, groups, _PARAMETER_COLUMNS, _FOLD_TILE, triton_dtype(stats.dtype), warps=4,
    )  # fmt: skip
    _Patches(INPUT_GRAD_SHAPE, x, stats.dtype).launch(group_input_grad_kernel, *inputs, means, x_grad, groups, silu)
    return x_grad, weight_grad, bias_grad
