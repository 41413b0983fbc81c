"""What DistributedFusedAdam needs beside `adam.update`."""

from typing import Optional, Union

import torch
import triton.language as tl

from apogee.kernels import adam, scale
from apogee.kernels.scalars import is_set, row_scalar, with_stride
from apogee.kernels.table import launch, load, locate, store, tile_at
from apogee.runtime.launcher import Kernel
from apogee.runtime.rules import PerTensor, Scalar
from apogee.runtime.table import TensorTable

update_with_remainders = adam.update  # its kernel knows them by their column


@Kernel
def skippable_copy_kernel(
    table_ptr, count, span, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
    inputs, outputs, factor_arg, factor_stride, skip_ptr,
):  # fmt: skip
    if is_set(skip_ptr):
        return
    row, size, starts, stops = locate(table_ptr, count, span, DEPTH, BLOCK)
    factor = row_scalar(factor_arg, row * factor_stride, FLOAT)
    for MASKED in tl.static_range(2):
        for index in range(starts[MASKED], stops[MASKED]):
            tile = tile_at(row, size, index, BLOCK, MASKED)
            store(outputs, tile, load(inputs, tile, MASKED, FLOAT) * factor, MASKED)


def copy(table: TensorTable, factor: Union[Scalar, PerTensor], *, skip: Optional[torch.Tensor] = None) -> None:
    launch(skippable_copy_kernel, scale.SHAPE, table, (0, 1), *with_stride(factor), skip)
