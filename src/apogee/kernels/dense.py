"""An activation's backward pass, which adds up the bias gradient on the way."""

import math
from typing import Tuple

import torch
import triton.language as tl

from apogee._runtime.tensors import compute_dtype
from apogee.kernels.column_sums import column_sums
from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.sizing import power_of_two, processors

_TILE, _MOST_COLUMNS = 1024, 256
_PROGRAMS_PER_PROCESSOR = 8  # all resident at once, even with the registers that GELU takes
_NAMES = {1: "relu", 2: "sigmoid", 3: "gelu"}
_GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))


@Kernel
def activation_backward_kernel(
    grad_ptr,
    kept_ptr,
    out_ptr,
    partials_ptr,
    count,
    groups,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FLOAT: tl.constexpr,
):
    group = (tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, COLUMNS), FLOAT)
    for start in range(group * ROWS, count, groups * ROWS):
        offsets = (rows.to(tl.int64) + start) * WIDTH + columns[None, :]
        inside = (rows < count - start) & (columns < WIDTH)[None, :]
        grad = tl.load(grad_ptr + offsets, inside, 0.0).to(FLOAT)
        kept = tl.load(kept_ptr + offsets, inside, 0.0).to(FLOAT)
        if ACTIVATION == "relu":
            grad = tl.where(kept <= 0, 0.0, grad)
        elif ACTIVATION == "sigmoid":
            grad = grad * (1 - kept) * kept
        else:
            scaled = kept * tl.full((), _GELU_LINEAR, FLOAT)
            cubic = kept * kept * tl.full((), 0.044715, FLOAT)
            gate = 1 / (1 + tl.exp(-scaled * (1 + cubic)))
            grad = grad * gate * (1 + (1 - gate) * scaled * (1 + 3 * cubic))
        rounded = grad.to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + offsets, rounded, inside)
        total += rounded.to(FLOAT)
    tl.store(partials_ptr + group * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


def activation_and_bias_gradients(
    grad: torch.Tensor, kept: torch.Tensor, activation: int
) -> Tuple[torch.Tensor, torch.Tensor]:
    grad, kept, device = grad.contiguous(), kept.contiguous(), grad.device
    count, width = grad.shape
    columns = min(power_of_two(width), _MOST_COLUMNS)
    rows, strips = _TILE // columns, -(-width // columns)
    groups = min(-(-count // rows), max(1, _PROGRAMS_PER_PROCESSOR * processors(device) // strips))
    wide = compute_dtype([grad.dtype])
    out, bias_grad = torch.empty_like(grad), grad.new_empty(width)
    partials = grad.new_empty((1, groups, width), dtype=wide)
    constants = (width, rows, columns, _NAMES[activation], triton_dtype(wide))
    activation_backward_kernel.launch(
        groups * strips, device, grad, kept, out, partials, count, groups, *constants, warps=4
    )
    column_sums(partials, bias_grad)
    return out, bias_grad
